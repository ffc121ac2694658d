import pytest

from harness import channel_error
from wire import eventually, texts


@pytest.fixture
def queue(ch):
    queue = ch.queue()
    ch.put(queue, *"abcd")
    return queue


@pytest.mark.parametrize(
    "method, fields, gone",
    [
        ("basic.ack", {"delivery_tag": 2}, "b"),
        ("basic.ack", {"delivery_tag": 3, "multiple": True}, "abc"),
        ("basic.ack", {"delivery_tag": 0, "multiple": True}, "abcd"),
        ("basic.reject", {"delivery_tag": 2}, "b"),
        ("basic.nack", {"delivery_tag": 2}, "b"),
        ("basic.nack", {"delivery_tag": 3, "multiple": True}, "abc"),
        ("basic.nack", {"delivery_tag": 0, "multiple": True}, "abcd"),
    ],
    ids=str,
)
def test_settled_messages_are_gone_and_the_rest_return_on_close(broker, ch, queue, method, fields, gone):
    consumer = broker.channel()
    consumer.consume(queue)
    consumer.deliveries(4)
    consumer.send(method, **fields)
    consumer.close()
    left = [text for text in "abcd" if text not in gone]
    eventually(lambda: ch.depth(queue), len(left))
    assert ch.drain(queue) == left


def test_multiple_skips_tags_that_are_already_settled(ch, queue):
    _a, b, c, _ = [ch.get(queue) for _ in range(4)]
    ch.ack(b)
    ch.nack(c, multiple=True, requeue=True)
    assert ch.drain(queue) == ["a", "c"]


def test_tag_zero_with_multiple_is_harmless_when_nothing_is_unacked(ch, queue):
    ch.send("basic.ack", delivery_tag=0, multiple=True)
    ch.send("basic.nack", delivery_tag=0, multiple=True)
    assert ch.depth(queue) == 4


@pytest.mark.parametrize(
    "method, fields",
    [
        ("basic.ack", {"delivery_tag": 9}),
        ("basic.ack", {"delivery_tag": 0}),
        ("basic.ack", {"delivery_tag": 9, "multiple": True}),
        ("basic.nack", {"delivery_tag": 9}),
        ("basic.reject", {"delivery_tag": 9}),
    ],
    ids=str,
)
def test_unknown_tag_closes_the_channel_and_requeues(broker, ch, queue, method, fields):
    ch.get(queue)
    with channel_error(406, method):
        ch.send(method, **fields)
        ch.sync()
    observer = broker.channel()
    eventually(lambda: observer.depth(queue), 4)


@pytest.mark.parametrize("no_ack", [False, True], ids=["second ack", "no-ack delivery"])
def test_acking_a_settled_delivery_closes_the_channel(ch, queue, no_ack):
    message = ch.get(queue, no_ack)
    if not no_ack:
        ch.ack(message)
    with channel_error(406, "basic.ack"):
        ch.ack(message)
        ch.sync()


def test_requeued_messages_regain_their_places_and_are_marked(ch, queue):
    a, b, c = [ch.get(queue) for _ in range(3)]
    ch.reject(b, requeue=True)
    ch.nack(c, requeue=True)
    ch.reject(a, requeue=True)
    again = [ch.get(queue) for _ in range(4)]
    assert [(m.text, m.redelivered, m.delivery_tag) for m in again] == [
        ("a", True, 4),
        ("b", True, 5),
        ("c", True, 6),
        ("d", False, 7),
    ]


def test_redelivered_is_per_queue(ch):
    exchange = ch.exchange("fanout")
    one, two = [ch.bind(ch.queue(), exchange) for _ in range(2)]
    ch.publish(exchange, "", "m")
    ch.reject(ch.get(one), requeue=True)
    assert (ch.get(one).redelivered, ch.get(two).redelivered) == (True, False)


def test_recover_redelivers_everything_unacked_under_new_tags(ch, queue):
    ch.consume(queue)
    ch.ack(ch.deliveries(4)[0])
    ch.call("basic.recover", requeue=True)
    assert [(m.text, m.redelivered, m.delivery_tag) for m in ch.deliveries(3)] == [
        ("b", True, 5),
        ("c", True, 6),
        ("d", True, 7),
    ]


@pytest.mark.parametrize("ending", ["channel close", "connection close", "socket drop"])
def test_unacked_messages_pass_to_another_consumer(broker, ch, queue, ending):
    first = broker.channel()
    first.consume(queue)
    first.deliveries(4)
    ch.consume(queue)
    assert ch.deliveries(0) == []
    {"channel close": first.close, "connection close": first.connection.close, "socket drop": first.connection.drop}[
        ending
    ]()
    again = ch.deliveries(4)
    assert texts(again) == list("abcd") and all(m.redelivered for m in again)


def test_settling_after_the_queue_is_deleted_is_harmless(ch, queue):
    a, b = ch.get(queue), ch.get(queue)
    ch.call("queue.delete", queue=queue)
    ch.queue(name=queue)
    ch.ack(a)
    ch.reject(b, requeue=True)
    assert ch.drain(queue) == []
