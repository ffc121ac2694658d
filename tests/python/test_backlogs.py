"""Backlogs of every kind that do not fit in the memory limit: nobody is blocked, and every message comes back whole."""

import pytest

from harness import dead_letter_to
from process import TIGHT_LIMIT
from shortcuts import deaths, fill
from wire import eventually

COUNT, SIZE = 1000, 100_000

each_delivery_mode = pytest.mark.parametrize("delivery_mode", [1, 2], ids=["transient", "persistent"])


def body(number, size=SIZE):
    return number.to_bytes(4) * (size // 4)


def fill_beyond_the_limit(ch, queue, **properties):
    for first in range(0, COUNT, 50):
        fill(ch, queue, [body(number) for number in range(first, first + 50)], **properties)


def take_all(ch, queue, count=COUNT):
    """Consumes the messages in order, and returns the last."""
    ch.qos(50)
    ch.consume(queue)
    for number in range(count):
        message = ch.delivery()
        assert message.body == body(number)
        ch.ack(message)
    return message


def hold_all(broker, queue):
    """Returns a channel that has all the messages unacknowledged, and the last of them."""
    holder = broker.channel()
    holder.consume(queue)
    for _ in range(COUNT):
        last = holder.delivery()
    return holder, last


def assert_never_blocked(broker):
    assert "publishers are blocked" not in broker.log()


@each_delivery_mode
def test_unacked_messages_leave_memory_and_come_back_when_requeued(start_broker, delivery_mode):
    broker = start_broker(config=TIGHT_LIMIT)
    ch = broker.channel(confirm=True)
    queue = ch.queue(durable=True)
    fill_beyond_the_limit(ch, queue, delivery_mode=delivery_mode)
    holder, _ = hold_all(broker, queue)
    [first] = broker.get(f"/api/queues/%2F/{queue}/peek?state=unacked&count=1")["items"]
    assert first["payload_bytes"] == SIZE
    holder.close()
    assert take_all(ch, queue).redelivered
    assert_never_blocked(broker)


@each_delivery_mode
def test_rejected_messages_are_read_back_to_become_dead_letters(start_broker, delivery_mode):
    broker = start_broker(config=TIGHT_LIMIT)
    ch = broker.channel(confirm=True)
    dead = ch.queue(durable=True)
    queue = ch.queue(dead_letter_to(dead), durable=True)
    fill_beyond_the_limit(ch, queue, delivery_mode=delivery_mode)
    holder, last = hold_all(broker, queue)
    holder.nack(last, requeue=False, multiple=True)
    # The deletion must not take the dead letters with it that are still on disk.
    holder.send("queue.delete", queue=queue)
    # Its answer waits for all of them, which on a busy machine takes longer than one wait may.
    for count in range(100, COUNT + 1, 100):
        eventually(lambda count=count: ch.depth(dead) >= count)
    holder.expect("queue.delete-ok")
    assert len(deaths(take_all(ch, dead))) == 1
    assert_never_blocked(broker)


@pytest.mark.parametrize("flag", ["exclusive", "auto_delete"])
def test_dead_letters_on_disk_outlast_a_queue_that_goes_with_its_client(start_broker, flag):
    broker = start_broker(config=TIGHT_LIMIT)
    ch, holder = broker.channel(), broker.channel(confirm=True)
    dead = ch.queue()
    queue = holder.queue(dead_letter_to(dead), **{flag: True})
    count = 300
    fill(holder, queue, [body(number) for number in range(count)])
    holder.consume(queue)
    holder.nack(holder.deliveries(count)[-1], requeue=False, multiple=True)
    holder.connection.close()
    take_all(ch, dead, count)


def test_consumers_of_a_client_that_stops_reading_leave_their_messages_on_disk(start_broker):
    broker = start_broker(config=TIGHT_LIMIT)
    ch, reader = broker.channel(confirm=True), broker.channel()
    queues = [ch.queue() for _ in range(COUNT)]
    for queue in queues:
        reader.consume(queue, no_ack=True)
    for number, queue in enumerate(queues):
        ch.publish("", queue, body(number))
    assert sorted(int.from_bytes(reader.delivery().body[:4]) for _ in queues) == list(range(COUNT))
    assert_never_blocked(broker)


def test_a_commit_to_many_queues_keeps_its_order_in_each(broker):
    ch = broker.channel()
    exchange, queues = ch.exchange("fanout"), [ch.queue() for _ in range(300)]
    for queue in queues:
        ch.bind(queue, exchange)
    ch.call("tx.select")
    # The small ones go to one queue after the other, and the large one divides them into two groups.
    bodies = [body(number, 4000 if number == 5 else 4) for number in range(10)]
    for each in bodies:
        ch.publish(exchange, "", each, mandatory=True)
    ch.call("tx.commit")
    assert {ch.depth(queue) for queue in queues} == {len(bodies)}
    for queue in queues[0], queues[-1]:
        ch.consume(queue, no_ack=True)
        assert [message.body for message in ch.deliveries(len(bodies))] == bodies


def test_retries_wait_on_disk(start_broker):
    broker = start_broker(config=TIGHT_LIMIT)
    ch = broker.channel(confirm=True)
    queue = ch.queue({"x-delayed-retry-min": 600_000}, durable=True)
    fill_beyond_the_limit(ch, queue, delivery_mode=2)
    holder, last = hold_all(broker, queue)
    holder.nack(last, requeue=True, multiple=True)
    eventually(lambda: broker.get(f"/api/queues/%2F/{queue}")["messages_delayed"] == COUNT)
    assert ch.call("queue.purge", queue=queue).message_count == COUNT
    assert_never_blocked(broker)


def test_delayed_messages_wait_on_disk_and_keep_their_order(start_broker):
    broker = start_broker(config=TIGHT_LIMIT)
    ch = broker.channel(confirm=True)
    queue, exchange = ch.queue(), ch.exchange("x-delayed-message", {"x-delayed-type": "fanout"})
    ch.bind(queue, exchange)
    for number in range(COUNT):
        ch.publish(exchange, "", body(number), headers={"x-delay": 3000})
    take_all(ch, queue)
    assert_never_blocked(broker)


def test_dead_letters_that_must_arrive_wait_on_disk_for_their_exchange(start_broker):
    broker = start_broker(config=TIGHT_LIMIT)
    ch = broker.channel(confirm=True)
    arguments = {"x-queue-type": "quorum", "x-dead-letter-strategy": "at-least-once", "x-dead-letter-exchange": "later"}
    queue = ch.queue({**arguments, "x-max-length": 0, "x-overflow": "drop-head"}, durable=True)
    fill_beyond_the_limit(ch, queue)
    dead = ch.queue(durable=True)
    ch.bind(dead, ch.exchange("fanout", name="later"))
    ch.consume(dead, no_ack=True)
    numbers = sorted(int.from_bytes(ch.delivery().body[:4]) for _ in range(COUNT))
    assert numbers == list(range(COUNT))
    assert_never_blocked(broker)


def test_a_fan_out_is_written_once(start_broker):
    broker = start_broker(config=TIGHT_LIMIT)
    ch = broker.channel(confirm=True)
    exchange, queues = ch.exchange("fanout"), [ch.queue() for _ in range(100)]
    for queue in queues:
        ch.bind(queue, exchange)
    for number in range(100):
        ch.publish(exchange, "", body(number))
    assert sum(path.stat().st_size for path in broker.files() if path.suffix == ".seg") < 3 * 100 * SIZE
    for queue in queues[0], queues[-1]:
        take_all(broker.channel(), queue, 100)
    assert_never_blocked(broker)
