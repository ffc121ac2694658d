"""What the consumers of a stream see when its leader changes under load, or while they are idle."""

import pika
import pytest

from messages import count, wait_until
from publishers import publishing
from queues import STREAM, declare_replicated


def consume(channel, stream, arguments, prefetch=100, acks=True):
    """Returns the list that the deliveries go to, each as its offset and its body's number."""
    got = []

    def take(_, method, properties, body):
        got.append((properties.headers["x-stream-offset"], int(body)))
        if acks:
            channel.basic_ack(method.delivery_tag)

    channel.add_on_cancel_callback(lambda _: pytest.fail("a consumer was cancelled"))
    channel.basic_qos(prefetch_count=prefetch)
    channel.basic_consume(stream, take, arguments=arguments)
    return got


@pytest.mark.parametrize("fault", ["kill", "stop", "pause"])
def test_every_message_has_one_offset_for_a_live_consumer_and_a_later_one(cluster, fault):
    stream, leader, *others = declare_replicated(cluster, STREAM)
    live, later = others[0].channel(), others[1].channel()
    seen = consume(live, stream, {}, prefetch=60_000)
    with publishing(stream, *others) as publishers:
        getattr(leader, fault)()
    total = sum(publisher.sent for publisher in publishers)
    assert count(later, stream) == total
    replayed = consume(later, stream, {"x-stream-offset": "first"})
    wait_until(live, lambda: len(seen) >= total)
    wait_until(later, lambda: len(replayed) >= total)
    assert seen == replayed
    assert [offset for offset, _ in seen] == list(range(total))
    for publisher in publishers:
        publisher.check([number for _, number in seen])


def test_a_consumer_that_has_had_nothing_misses_nothing_while_its_node_finds_the_leader(cluster):
    stream, leader, one, other = declare_replicated(cluster, STREAM)
    publisher, idle = one.channel(), other.channel()
    publisher.basic_publish("", stream, "0")
    seen = consume(idle, stream, {"x-stream-offset": "next"})
    cluster.network.cut(leader, other, kinds=["data"])
    publisher.basic_publish("", stream, "1")
    cluster.network.heal()
    wait_until(idle, lambda: seen)
    assert seen == [(1, 1)]


def test_acknowledgements_out_of_order_move_a_filtered_name_rightly_across_a_failover(cluster):
    stream, leader, one, other = declare_replicated(cluster, STREAM)
    publisher, channel = one.channel(), other.channel()
    for number in range(20):
        headers = {"x-stream-filter-value": "odd" if number % 2 else "even"}
        publisher.basic_publish("", stream, str(number), pika.BasicProperties(headers=headers))
    arguments = {"x-stream-offset": "first", "x-stream-filter": "odd", "x-stream-consumer-name": "odd"}
    seen = consume(channel, stream, arguments, prefetch=4, acks=False)
    wait_until(channel, lambda: len(seen) == 4)
    channel.basic_ack(2)
    leader.kill()
    channel.basic_ack(1)
    channel.basic_ack(4)
    wait_until(channel, lambda: len(seen) >= 7)
    assert [offset for offset, _ in seen] == [1, 3, 5, 7, 9, 11, 13]
    channel.close()
    resumed = consume(publisher, stream, arguments)
    wait_until(publisher, lambda: len(resumed) >= 8)
    assert [offset for offset, _ in resumed] == list(range(5, 20, 2))
