"""x-queue-type=quorum as a client of a single node sees it."""

import pytest

from codec import Field
from harness import channel_error, dead_letter_to
from wire import eventually, texts

QUORUM = {"x-queue-type": "quorum"}


def test_publish_confirm_consume_ack(ch):
    queue = ch.queue(QUORUM, durable=True)
    assert ch.put(queue, *"abc") == [True] * 3
    ch.qos(2)
    ch.consume(queue)
    first = ch.deliveries(2)
    ch.ack(first[0])
    assert texts(first + ch.deliveries(1)) == list("abc")
    assert not first[0].redelivered and not first[0].headers.get("x-delivery-count")


@pytest.mark.parametrize(
    "change", [{"durable": False}, {"exclusive": True}, {"auto_delete": True}, {"name": ""}], ids=str
)
def test_must_be_durable_shared_permanent_and_named(ch, change):
    with channel_error(406, "queue.declare"):
        ch.queue(QUORUM, **{"durable": True, **change})


def test_type_cannot_be_changed(broker, ch):
    quorum, classic = ch.queue(QUORUM, durable=True), ch.queue(durable=True)
    assert ch.queue(QUORUM, name=quorum, durable=True) == quorum
    for queue, type in [(quorum, "classic"), (classic, "quorum")]:
        with channel_error(406, "queue.declare"):
            broker.channel().queue({"x-queue-type": type}, name=queue, durable=True)


def test_redeliveries_are_counted_up_to_the_limit_and_then_dead_lettered(ch):
    dead = ch.queue()
    queue = ch.queue({**QUORUM, "x-delivery-limit": 2, **dead_letter_to(dead)}, durable=True)
    ch.put(queue, "poison")
    ch.consume(queue)
    ch.reject(ch.delivery(), requeue=True)
    for count in (1, 2):
        message = ch.delivery()
        assert message.redelivered and message.typed_headers["x-delivery-count"] == Field("l", count)
        ch.reject(message, requeue=True)
    death = ch.take(dead).headers["x-death"][0]
    assert (death["reason"], death["queue"], ch.deliveries(0)) == ("delivery_limit", queue, [])


def test_default_delivery_limit_is_twenty(ch):
    dead = ch.queue()
    queue = ch.queue({**QUORUM, **dead_letter_to(dead)}, durable=True)
    ch.put(queue, "poison")
    ch.consume(queue)
    for _ in range(21):
        ch.reject(ch.delivery(), requeue=True)
    assert (ch.take(dead).text, ch.deliveries(0)) == ("poison", [])


def test_losing_a_consumer_counts_as_a_delivery(broker, ch):
    queue, consumer = ch.queue(QUORUM, durable=True), broker.channel()
    ch.put(queue, "m")
    consumer.consume(queue)
    consumer.delivery()
    consumer.connection.drop()
    assert ch.take(queue).headers["x-delivery-count"] == 1


def test_length_limit_and_ttl_apply(ch):
    dead = ch.queue()
    queue = ch.queue({**QUORUM, "x-max-length": 1, **dead_letter_to(dead)}, durable=True)
    ch.put(queue, "dropped")
    ch.put(queue, "expired", expiration="50")
    eventually(lambda: ch.depth(dead), 2)
    assert [ch.get(dead).headers["x-first-death-reason"] for _ in range(2)] == ["maxlen", "expired"]
