"""Retry with back-off, delivery limits and consumer timeouts."""

import time

import pytest

from harness import channel_error, dead_letter_to
from shortcuts import NEVER_MS, deaths, takes_at_least
from wire import eventually, texts


def retry(**settings):
    return {f"x-delayed-retry-{name}": value for name, value in settings.items()}


@pytest.mark.parametrize(
    "settings, delays",
    [
        (retry(min=100, max=NEVER_MS), [100, 200, 300]),
        (retry(min=100), [100]),
        (retry(min=30, multiplier=3, max=NEVER_MS), [30, 90, 270]),
        (retry(min=100, multiplier=1.5, max=NEVER_MS), [100, 150, 225]),
        (retry(min=50, multiplier=100_000, max=150), [50, 150, 150]),
        (retry(min=1, multiplier=10, max=2), [1] + [2] * 80),
    ],
    ids=["linear", "min alone", "exponential", "fractional", "capped", "past the range of the power"],
)
@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_returned_message_waits_longer_each_time(ch, kind, settings, delays):
    queue = ch.queue({"x-queue-type": kind, "x-delivery-limit": 100, **settings}, durable=True)
    ch.consume(queue)
    ch.put(queue, "m")
    message = ch.delivery()
    for delay in delays:
        with takes_at_least(delay):
            ch.nack(message, requeue=True)
            message = ch.delivery()
        assert message.redelivered


@pytest.mark.parametrize(
    "kind, prompt",
    [
        ("disabled", ["nacked", "rejected", "abandoned"]),
        ("returned", ["rejected", "abandoned"]),
        ("failed", ["nacked"]),
        ("all", []),
    ],
)
def test_type_chooses_which_returns_wait(broker, ch, kind, prompt):
    queue, worker = ch.queue(retry(type=kind, min=NEVER_MS)), broker.channel()
    ch.put(queue, "nacked", "rejected", "abandoned", "fresh")
    nacked, rejected, _ = (worker.get(queue) for _ in range(3))
    worker.nack(nacked, requeue=True)
    worker.reject(rejected, requeue=True)
    worker.close()
    assert worker.connection.channel().drain(queue) == [*prompt, "fresh"]


@pytest.mark.parametrize(
    "name, value",
    [
        ("type", "sometimes"),
        ("type", 1),
        ("min", -1),
        ("min", "1"),
        ("max", -1),
        ("multiplier", 0),
        ("multiplier", "2"),
    ],
)
def test_bad_retry_argument_is_named(ch, name, value):
    with channel_error(406, "queue.declare"):
        ch.queue(retry(**{"min": 10, name: value}))
    assert f"x-delayed-retry-{name}" in ch.error.text


def test_waiting_message_holds_no_prefetch_slot(ch):
    queue = ch.queue(retry(min=NEVER_MS))
    ch.put(queue, "fails", "next")
    ch.qos(1)
    ch.consume(queue)
    ch.nack(ch.delivery(), requeue=True)
    assert texts(ch.deliveries(1)) == ["next"]


def test_retried_message_keeps_its_priority(ch):
    queue = ch.queue({"x-max-priority": 5, **retry(min=50)})
    ch.put(queue, "low")
    ch.put(queue, "high", priority=5)
    ch.nack(ch.get(queue), requeue=True)
    time.sleep(0.06)
    eventually(lambda: ch.depth(queue), 2)
    assert ch.drain(queue) == ["high", "low"]


def test_message_expires_on_time_while_it_waits(ch, dead):
    queue = ch.queue({**retry(min=NEVER_MS), **dead_letter_to(dead)})
    ch.consume(queue)
    ch.put(queue, "m", expiration="200")
    ch.nack(ch.delivery(), requeue=True)
    assert deaths(ch.take(dead)) == [(queue, "expired", 1)]


def test_purge_removes_waiting_messages(ch):
    queue = ch.queue(retry(min=200))
    ch.put(queue, "purged")
    ch.nack(ch.get(queue), requeue=True)
    ch.call("queue.purge", queue=queue)
    ch.put(queue, "marker")
    ch.nack(ch.get(queue), requeue=True)
    assert (ch.take(queue).text, ch.depth(queue)) == ("marker", 0)


def test_waiting_messages_go_with_their_queue(ch):
    queue = ch.queue(retry(min=100))
    for body in ("old", "new"):
        ch.call("queue.delete", queue=queue)
        ch.put(ch.queue(retry(min=100), name=queue), body)
        ch.nack(ch.get(queue), requeue=True)
    assert (ch.take(queue).text, ch.depth(queue)) == ("new", 0)


def test_message_over_its_limit_is_dead_lettered_without_a_last_wait(ch, dead):
    queue = ch.queue({"x-delivery-limit": 0, **retry(min=NEVER_MS), **dead_letter_to(dead)})
    ch.put(queue, "m")
    ch.nack(ch.get(queue), requeue=True)
    assert deaths(ch.take(dead)) == [(queue, "delivery_limit", 1)]


def test_every_kind_of_requeue_counts_towards_a_classic_queues_limit(broker, ch, dead):
    queue = ch.queue({"x-delivery-limit": 4, **dead_letter_to(dead)})
    ch.put(queue, "poison")
    for give_back in [
        lambda worker, message: worker.nack(message, requeue=True),
        lambda worker, message: worker.reject(message, requeue=True),
        lambda worker, _: worker.call("basic.recover", requeue=True),
        lambda worker, _: worker.close(),
        lambda worker, _: worker.connection.drop(),
    ]:
        worker = broker.channel()
        give_back(worker, worker.take(queue, no_ack=False))
    assert deaths(ch.take(dead)) == [(queue, "delivery_limit", 1)]
    assert ch.depth(queue) == 0


def test_classic_queue_has_no_limit_of_its_own(ch):
    queue = ch.queue()
    ch.put(queue, "m")
    for _ in range(300):
        ch.nack(ch.get(queue), requeue=True)
    assert ch.drain(queue) == ["m"]


def test_delivery_count_starts_again_in_the_next_queue(ch, dead):
    second = ch.queue({"x-delivery-limit": 1, **dead_letter_to(dead)})
    first = ch.queue({"x-delivery-limit": 1, **dead_letter_to(second)})
    ch.put(first, "m")
    for queue in (first, first, second, second):
        ch.nack(ch.take(queue, no_ack=False), requeue=True)
    assert deaths(ch.take(dead)) == [(second, "delivery_limit", 1), (first, "delivery_limit", 1)]


@pytest.mark.parametrize("where", ["queue", "consumer"])
def test_consumer_that_holds_a_message_too_long_loses_its_channel(broker, ch, where):
    timeout = {where: {"x-consumer-timeout": 200}}
    queue, worker = ch.queue(timeout.get("queue")), broker.channel()
    worker.consume(queue, arguments=timeout.get("consumer"))
    with takes_at_least(200), channel_error(406, None):
        ch.put(queue, "m")
        worker.wait(lambda: False)
    assert worker.connection.channel().take(queue).redelivered


def test_consumer_timeout_spares_acked_and_no_ack_deliveries(broker, ch):
    queue = ch.queue({"x-consumer-timeout": 1500})
    prompt, carefree, slow = (broker.channel() for _ in range(3))
    prompt.consume(queue, "prompt")
    ch.put(queue, "acked")
    prompt.ack(prompt.delivery())
    prompt.cancel("prompt")
    carefree.consume(queue, "carefree", no_ack=True)
    ch.put(queue, "needs no ack")
    carefree.delivery()
    carefree.cancel("carefree")
    slow.consume(queue)
    ch.put(queue, "held")
    with channel_error(406, None):
        slow.wait(lambda: False)
    prompt.sync()
    carefree.sync()
