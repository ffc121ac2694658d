import random
import time

import pytest

from codec import PROTOCOL_HEADER, method_frame


def dribble(connection, data):
    for i in range(len(data)):
        connection.write(data[i : i + 1])
        time.sleep(0.001)  # lets each byte leave in a segment of its own


def test_frames_split_at_every_byte(broker, names):
    connection = broker.socket()
    dribble(connection, PROTOCOL_HEADER)
    assert connection.control.expect("connection.start").minor == 9
    ch, queue = broker.channel(), names.queue()
    dribble(ch.connection, method_frame(ch.number, "queue.declare", queue=queue))
    ch.expect("queue.declare-ok")
    dribble(ch.connection, b"".join(ch.frames("", queue, "split body", chunk=4, headers={"k": "v"})))
    message = ch.take(queue)
    assert (message.text, message.headers) == ("split body", {"k": "v"})


@pytest.mark.parametrize("size", [0, 8184, 8185, 3 * 8184, 2_000_000])
def test_body_sizes_around_the_frame_limit(broker, size):
    ch = broker.channel(confirm=True, frame_max=8192)
    queue, body = ch.queue(), random.Random(size).randbytes(size)
    ch.put(queue, body, "next")
    assert ch.get(queue).body == body
    assert ch.get(queue).text == "next"


@pytest.mark.parametrize("publisher_max, consumer_max", [(131072, 8192), (8192, 131072)])
def test_body_is_reframed_for_each_consumer(broker, publisher_max, consumer_max):
    """The client itself fails on any frame above the frame_max it negotiated."""
    publisher = broker.channel(confirm=True, frame_max=publisher_max)
    consumer = broker.channel(frame_max=consumer_max)
    exchange, body = publisher.exchange("fanout"), random.Random(1).randbytes(300_000)
    pushed, pulled = [publisher.bind(publisher.queue(), exchange) for _ in range(2)]
    consumer.consume(pushed)
    publisher.publish(exchange, "", body)
    assert consumer.delivery().body == body
    assert consumer.get(pulled).body == body


def test_content_frames_of_two_channels_may_interleave(broker):
    connection = broker.connect()
    one, two = connection.channel(), connection.channel()
    first, second = one.queue(), two.queue()
    pairs = zip(
        one.frames("", first, "aaabbb", chunk=3, type="one"), two.frames("", second, "xxxyyy", chunk=3, type="two")
    )
    connection.write(b"".join(a + b for a, b in pairs))
    a, b = one.take(first), two.take(second)
    assert (a.text, a.properties) == ("aaabbb", {"type": "one"})
    assert (b.text, b.properties) == ("xxxyyy", {"type": "two"})


def test_unfinished_content_does_not_hold_up_another_channel(ch):
    queue, slow = ch.queue(), ch.connection.channel()
    *start, last = slow.frames("", queue, "slow", chunk=2)
    ch.connection.write(b"".join(start))
    ch.put(queue, "fast")
    ch.connection.write(last)
    assert [ch.take(queue).text for _ in range(2)] == ["fast", "slow"]
