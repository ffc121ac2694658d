"""A queue's de-duplication window holds through any node, and outlasts its leader."""

import pika
import pytest

from messages import take_all
from processes import eventually
from queues import dead_letters_to, unique, wait_for_members

WINDOW = {"x-deduplication-window": 3_600_000}


def send(node, queue, ids):
    channel = node.channel()
    for message_id in ids:
        channel.basic_publish("", queue, message_id, pika.BasicProperties(delivery_mode=2, message_id=message_id))


@pytest.fixture
def queue(cluster):
    name = unique("ids")
    yield name
    cluster.heal()
    cluster["a"].call("DELETE", f"policies/%2F/{name}")
    cluster["a"].api("DELETE", f"queues/%2F/{name}")


def test_a_remote_queue_drops_duplicates_and_takes_dead_letters(cluster, queue):
    a, b, c = cluster
    a.channel().queue_declare(queue, durable=True, arguments=WINDOW)
    for node in cluster:
        send(node, queue, "xy")
    dying = {"x-message-ttl": 0, **dead_letters_to(queue)}
    send(b, b.channel().queue_declare("", exclusive=True, arguments=dying).method.queue, "x")
    eventually(lambda: c.get(f"queues/%2F/{queue}")["messages"], 3)
    assert take_all(c, queue) == ["x", "y", "x"]
    assert c.get(f"queues/%2F/{queue}")["message_stats"]["deduplicate"] == 4


@pytest.mark.parametrize("kind", ["quorum", "classic"])
def test_ids_of_consumed_messages_outlast_a_new_group_and_a_failover(cluster, queue, kind):
    a, b, _ = cluster
    a.channel().queue_declare(queue, durable=True, arguments={**WINDOW, "x-queue-type": kind})
    send(b, queue, "xy")
    assert take_all(b, queue) == ["x", "y"]
    if kind == "classic":
        a.api("PUT", f"policies/%2F/{queue}", {"pattern": f"^{queue}$", "definition": {"ha-mode": "all"}})
    leader = wait_for_members(b, queue)
    send(b, queue, "yz")

    leader.kill()
    survivor = cluster.without(leader)[0]
    send(survivor, queue, "xyzw")
    assert take_all(survivor, queue) == ["z", "w"]


def test_a_stream_keeps_its_ids_through_a_failover(cluster, queue):
    a, b, _ = cluster
    a.channel().queue_declare(queue, durable=True, arguments={**WINDOW, "x-queue-type": "stream"})
    route = f"queues/%2F/{queue}"
    leader = wait_for_members(b, queue)
    send(b, queue, "xyx")
    leader.kill()
    survivor = cluster.without(leader)[0]
    send(survivor, queue, "yzx")
    eventually(lambda: [survivor.get(route).get(field) for field in ("messages", "deduplication_ids")], [3, 3])
