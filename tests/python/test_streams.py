"""Streams, where they promise more than RabbitMQ's: none of its defects, stored offsets, and replay in little memory."""

import threading
import time

import pytest

from codec import Field
from harness import channel_error
from process import TIGHT_LIMIT
from shortcuts import fill as put_all
from shortcuts import numbered
from streams import SMALL_SEGMENTS, fill, numbers, offsets, oldest, read_to, reader, stream
from wire import eventually, texts


def named(ch, queue, name="billing", offset="first", prefetch=100, **arguments):
    return reader(ch, queue, offset, {"x-stream-consumer-name": name, **arguments}, prefetch)


def resumes_at(ch, queue, **options):
    """The offset of the first message that the name gets, which stays unacknowledged."""
    consumer = named(ch, queue, prefetch=1, **options)
    [offset] = offsets([consumer.delivery()])
    consumer.close()
    return offset


def test_every_property_and_header_passes_unchanged(ch):
    queue = stream(ch)
    live = reader(ch, queue)
    headers = {"table": {"inner": Field("s", -2)}, "array": [Field("b", 1), "two"], "small": Field("B", 200)}
    ch.put(queue, "full", headers=headers, cluster_id="east", expiration="60000")
    ch.put(queue, "bare")
    classic = ch.queue()
    ch.put(classic, "full", headers=headers, cluster_id="east", expiration="60000")
    sent = ch.get(classic).properties
    for consumer in live, reader(ch, queue, "first"):
        full, bare = consumer.deliveries(2)
        assert full.properties == {**sent, "headers": {**sent["headers"], "x-stream-offset": Field("l", 0)}}
        assert bare.properties == {"headers": {"x-stream-offset": Field("l", 1)}}


def test_offsets_have_no_gaps(ch):
    queue = stream(ch, SMALL_SEGMENTS)
    fill(ch, queue, 50)
    assert offsets(read_to(reader(ch, queue, "first"), "49")) == list(range(50))


def test_an_offset_past_the_end_passes_over_no_new_message(ch):
    queue = stream(ch)
    ch.put(queue, "old")
    consumer = reader(ch, queue, 1000)
    ch.put(queue, "new")
    assert offsets(consumer.deliveries(1)) == [1]


def test_next_is_fixed_when_the_consumer_is_accepted(broker, ch):
    queue, consumer = stream(ch), broker.channel()
    consumer.qos(1)
    for number in numbered(30):
        tag = consumer.consume(queue, arguments={"x-stream-offset": "next"})
        ch.put(queue, number)
        message = consumer.delivery()
        assert message.text == number
        consumer.ack(message)
        consumer.cancel(tag)


def test_a_filter_is_exact_within_a_batch(ch):
    queue, wanted = stream(ch), {"x-stream-filter": ["7", "x"]}
    live = reader(ch, queue, "next", wanted)
    for number in range(500):
        ch.put(queue, str(number), headers={"x-stream-filter-value": str(number % 100)}, wait=False)
    assert all(ch.all_confirms())
    for consumer in live, reader(ch, queue, "first", wanted):
        assert numbers(consumer.deliveries(5)) == [7, 107, 207, 307, 407]


def test_nothing_older_than_max_age_is_delivered(ch):
    queue = stream(ch, {"x-max-age": "2s"})
    slow = reader(ch, queue, prefetch=1)
    ch.put(queue, "held", "too old")
    held = slow.delivery()
    time.sleep(2.1)
    assert reader(ch, queue, "first").deliveries(0) == []
    slow.ack(held)
    assert slow.deliveries(0) == []
    eventually(lambda: ch.depth(queue), 0)
    ch.put(queue, "new")
    assert offsets(slow.deliveries(1)) == [2]


def test_the_size_limit_holds_to_the_message(ch):
    queue = stream(ch, {"x-max-length-bytes": 10_000})
    fill(ch, queue, 25)
    eventually(lambda: (ch.depth(queue), oldest(ch, queue)), (10, 15))


def test_counts_are_current_and_conditions_of_a_delete_hold(broker, ch):
    queue = stream(ch)
    consumer = reader(ch, queue)
    for count in range(1, 6):
        ch.put(queue, "m")
        assert (ch.depth(queue), ch.consumers(queue)) == (count, 1)
    for condition in "if_empty", "if_unused":
        with channel_error(406, "queue.delete"):
            broker.channel().call("queue.delete", queue=queue, **{condition: True})
    consumer.close()
    assert ch.call("queue.delete", queue=queue, if_unused=True).message_count == 5


MISTAKES = [
    ("x-stream-offset", "middle"),
    ("x-stream-offset", 1.5),
    ("x-stream-filter", 5),
    ("x-stream-filter", ["red", 5]),
    ("x-stream-match-unfiltered", "yes"),
    ("x-stream-consumer-name", ""),
    ("x-stream-consumer-name", "n" * 256),
]


def test_a_mistake_closes_only_its_channel_and_names_the_cause(ch):
    queue = stream(ch)

    def refusal(method, **fields):
        channel = ch.connection.channel()
        channel.qos(1)
        with channel_error(406, method):
            channel.call(method, **{"queue": queue, **fields})
        return channel.error.text

    for name, value in MISTAKES:
        assert name in refusal("basic.consume", arguments={name: value})
    assert "stream" in refusal("basic.get")
    assert "stream" in refusal("queue.purge")
    assert "ack" in refusal("basic.consume", no_ack=True)
    soon = {"x-queue-type": "stream", "x-max-age": "soon"}
    assert "x-max-age" in refusal("queue.declare", queue=f"{queue}-2", durable=True, arguments=soon)
    assert ch.put(queue, "m", headers={"x-stream-filter-value": 5}) == [True]
    assert texts(reader(ch, queue, "first").deliveries(1)) == ["m"]


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_other_queues_ignore_the_arguments_of_streams_that_the_first_release_took(ch, kind):
    extra = {"x-initial-cluster-size": 0, "x-stream-max-segment-size-bytes": "big", "x-stream-filter-size-bytes": 1}
    queue = ch.queue({"x-queue-type": kind, **extra}, durable=True)
    assert ch.put(queue, "m") == [True]
    again = ch.call("queue.declare", queue=queue, durable=True, arguments={"x-queue-type": kind})
    assert again.message_count == 1


def test_a_name_resumes_at_its_first_message_that_was_not_acknowledged(ch):
    queue = stream(ch)
    put_all(ch, queue, numbered(10))
    consumer = named(ch, queue)
    messages = consumer.deliveries(10)
    consumer.ack(messages[2], multiple=True)
    consumer.reject(messages[3], requeue=False)
    consumer.ack(messages[5])
    consumer.close()
    assert [resumes_at(ch, queue, offset=offset) for offset in ("first", "next", 8)] == [4, 4, 4]
    assert resumes_at(ch, queue, name="other") == 0


def test_a_requeued_message_comes_again_to_the_next_consumer_of_the_name(ch):
    queue = stream(ch)
    put_all(ch, queue, numbered(3))
    consumer = named(ch, queue)
    first, second, third = consumer.deliveries(3)
    consumer.ack(first)
    consumer.nack(second, requeue=True)
    consumer.ack(third)
    consumer.close()
    assert resumes_at(ch, queue) == 1


def test_a_name_that_began_at_next_misses_nothing_while_it_is_away(ch):
    queue = stream(ch)
    ch.put(queue, "before")
    named(ch, queue, offset="next").close()
    ch.put(queue, "meanwhile")
    assert resumes_at(ch, queue, offset="next") == 1


@pytest.mark.parametrize("signal", ["terminate", "kill"])
def test_messages_offsets_and_names_outlast_the_process(start_broker, signal):
    broker = start_broker()
    ch = broker.channel(confirm=True)
    stream(ch, name="s")
    put_all(ch, "s", numbered(300))
    ch.qos(100)
    ch.consume("s", arguments={"x-stream-offset": "first", "x-stream-consumer-name": "billing"})
    ch.ack([ch.delivery() for _ in range(100)][41], multiple=True)
    # This confirm shows that the acknowledgement before it has been stored too.
    ch.put("s", "300")
    ch.put("s", *map(str, range(301, 1000)), wait=False)
    broker.end(signal)

    ch = start_broker().channel(confirm=True)
    count = ch.depth("s")
    assert count >= 301
    ch.put("s", str(count))
    messages = read_to(reader(ch, "s", "first"), str(count))
    assert offsets(messages) == numbers(messages) == list(range(count + 1))
    assert resumes_at(ch, "s") == 42


def test_replays_stay_within_a_tight_memory_limit_and_block_nobody(start_broker):
    broker, count, size = start_broker(config=TIGHT_LIMIT), 1200, 100_000
    ch = broker.channel(confirm=True)
    queue, other = stream(ch), ch.queue(durable=True)
    for first in range(0, count, 50):
        put_all(ch, queue, [number.to_bytes(4) * (size // 4) for number in range(first, first + 50)])
    # These never read their sockets, and each may be sent the whole stream.
    for stalled in [broker.channel() for _ in range(20)]:
        stalled.qos(count)
        stalled.send("basic.consume", queue=queue, arguments={"x-stream-offset": "first"})
    replaying, read = reader(broker.channel(), queue, "first", prefetch=count), []

    def replay():
        for number in range(count):
            read.append(replaying.delivery().body == number.to_bytes(4) * (size // 4))

    thread = threading.Thread(target=replay)
    thread.start()
    while thread.is_alive():
        assert ch.put(other, "m", delivery_mode=2) == [True]
        assert ch.get(other, no_ack=True).text == "m"
        thread.join(0.05)
    assert read == [True] * count
    assert broker.resident_bytes() < 96_000_000
    assert "publishers are blocked" not in broker.log()
