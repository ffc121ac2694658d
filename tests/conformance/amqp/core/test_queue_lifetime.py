"""Exclusive and auto-delete queues."""

import pytest

from harness import channel_error
from wire import eventually


@pytest.mark.parametrize(
    "method, fields",
    [
        ("queue.declare", {"exclusive": True}),
        ("queue.declare", {"passive": True}),
        ("queue.bind", {"exchange": "amq.direct"}),
        ("queue.purge", {}),
        ("queue.delete", {}),
        ("basic.consume", {}),
        ("basic.get", {}),
    ],
    ids=str,
)
def test_exclusive_queue_is_locked_to_other_connections(broker, ch, method, fields):
    queue = ch.queue(exclusive=True)
    with channel_error(405, method):
        broker.channel().call(method, queue=queue, **fields)


def test_exclusive_queue_belongs_to_the_connection_and_anyone_may_publish(broker, ch):
    queue, sibling = ch.queue(exclusive=True), ch.connection.channel()
    ch.close()
    broker.channel(confirm=True).put(queue, "m")
    assert sibling.queue(name=queue, exclusive=True) == queue
    assert sibling.drain(queue) == ["m"]


def test_shared_queue_cannot_be_redeclared_exclusive(ch):
    queue = ch.queue()
    with channel_error(405, "queue.declare"):
        ch.queue(name=queue, exclusive=True)


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_exclusive_queue_goes_with_its_connection_even_if_durable(broker, ch, ending):
    queue = ch.queue(exclusive=True, durable=True)
    assert broker.has_queue(queue)
    getattr(ch.connection, ending)()
    eventually(lambda: broker.has_queue(queue), False)


def test_auto_delete_queue_goes_with_its_last_consumer(broker, ch):
    queue = ch.queue(auto_delete=True)
    first, second = ch.consume(queue), ch.consume(queue)
    ch.cancel(first)
    assert ch.consumers(queue) == 1
    ch.cancel(second)
    eventually(lambda: broker.has_queue(queue), False)


def test_auto_delete_queue_goes_on_channel_close_even_with_messages_left(broker, ch):
    queue = ch.queue(auto_delete=True)
    ch.put(queue, "a", "b")
    ch.qos(1)
    ch.consume(queue)
    ch.close()
    eventually(lambda: broker.has_queue(queue), False)


def test_auto_delete_queue_stays_until_it_has_had_a_consumer(broker, ch):
    queue = ch.queue(auto_delete=True)
    ch.put(queue, "m")
    assert ch.drain(queue) == ["m"]
    ch.connection.close()
    assert broker.has_queue(queue)
