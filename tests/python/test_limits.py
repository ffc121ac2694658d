"""What a client can make the broker hold or do is bounded, and the refusal names the limit."""

import resource
import time

import pytest

from codec import frame, header_frame, method_frame
from harness import channel_error, dead_letter_to
from process import MB, TIGHT_LIMIT
from shortcuts import fill, numbered
from wire import ConnectionClosed, Disconnected, eventually

BODY = 3


def test_unfinished_bodies_of_a_connection_are_limited(start_broker):
    connection = start_broker().connect()
    channels = [connection.channel() for _ in range(5)]

    def send_most_of_a_message(ch):
        connection.write(method_frame(ch.number, "basic.publish") + header_frame(ch.number, 128 * MB))
        piece = frame(BODY, ch.number, bytes(120 * 1024))
        for _ in range(1024):
            connection.write(piece)

    for ch in channels:
        send_most_of_a_message(ch)
    with channel_error(406, "basic.publish"):
        channels[-1].wait(lambda: False)
    # What the closed channel had sent counts no more.
    ch = connection.channel(confirm=True)
    assert ch.put(ch.queue(), bytes(30 * MB)) == [True]


def test_more_routing_keys_are_limited(ch):
    queue = ch.queue()
    assert ch.publish("", "", "m", headers={"CC": ["nowhere"] * 4095, "BCC": [queue]})
    assert ch.drain(queue) == ["m"]
    with channel_error(406, "basic.publish"):
        ch.publish("", "", "m", headers={"CC": ["nowhere"] * 4096, "BCC": [queue]})


def test_crowd_is_refused_and_leaves_the_store_its_descriptors(start_broker):
    broker = start_broker()
    ch = broker.channel(confirm=True)
    queue, limit = ch.queue(durable=True), broker.descriptors() + 40
    resource.prlimit(broker.process.pid, resource.RLIMIT_NOFILE, (limit, limit))
    with pytest.raises(ConnectionClosed, match=f"connection limit.*{limit} files"):
        for _ in range(40):
            broker.connect()
    crowd = [broker.socket() for _ in range(60)]
    with pytest.raises((Disconnected, ConnectionError)):
        crowd[-1].greet()
    # These take several new log files.
    fill(ch, queue, numbered(30, size=MB), delivery_mode=2)

    for connection in broker.connections[1:]:
        connection.drop()
    eventually(lambda: broker.descriptors() < limit - 30)
    broker.channel().sync()
    eventually(lambda: broker.log().count("cannot accept"), 1)


def test_stranger_holds_no_pooled_buffer(start_broker):
    broker = start_broker()
    ch = broker.channel()
    queue = ch.queue()
    ch.consume(queue, no_ack=True)
    burst = b"".join(ch.frames("", queue, bytes(8000))) * 30
    before = broker.resident_bytes()
    for _ in range(400):
        ch.connection.write(burst)
        for _ in range(30):
            ch.delivery()
        broker.socket().write(b"A")
    assert broker.resident_bytes() - before < 12 * MB


def test_many_shallow_queues_spill_to_end_an_alarm(start_broker):
    ch = start_broker(config=TIGHT_LIMIT).channel(confirm=True)
    queues = [ch.queue(durable=True) for _ in range(400)]
    for queue in queues:
        fill(ch, queue, numbered(4, size=100_000), delivery_mode=2)
    assert {ch.depth(queue) for queue in queues} == {4}


@pytest.mark.parametrize("delivery_mode", [1, 2], ids=["transient", "persistent"])
def test_backlog_that_dies_at_once_does_not_pile_up_in_memory(start_broker, delivery_mode):
    broker = start_broker()
    ch, dead = broker.channel(confirm=True), broker.channel().queue(durable=True)
    queue = ch.queue(dead_letter_to(dead), durable=True)
    for _ in range(40):
        fill(ch, queue, [bytes(100_000)] * 100, delivery_mode=delivery_mode)
    broker.put("/api/policies/%2F/p", {"pattern": queue, "definition": {"max-length": 0}})
    for count in range(100, 4001, 100):
        eventually(lambda count=count: ch.depth(dead) >= count)
    assert broker.resident_bytes("VmHWM") < 220 * MB


def test_slow_reader_of_a_large_get_is_not_timed_out(broker, ch):
    queue = ch.queue()
    ch.put(queue, bytes(40 * MB))
    reader = broker.channel(heartbeat=2)
    reader.send("basic.get", queue=queue)
    # For longer than two heartbeats, the broker has too much to write for it to read any.
    for _ in range(25):
        reader.connection.write(frame(8, 0, b""))
        for _ in range(4):
            reader.connection.pump()
        time.sleep(0.2)
    # On a busy machine the rest takes longer than two heartbeats too.
    while not reader.inbox:
        reader.connection.write(frame(8, 0, b""))
        reader.connection.pump()
    assert len(reader.expect("basic.get-ok").body) == 40 * MB
