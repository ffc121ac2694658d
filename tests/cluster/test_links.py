"""A link runs on one node, and an event is published by one."""

import pytest
from pika.exceptions import ChannelClosedByBroker

from messages import count
from processes import eventually
from queues import QUORUM, describe


def runners(node, route, state):
    return [link["node"] for link in node.get(route) if link[state] == "running"]


def test_links_move_when_their_node_dies(make_cluster):
    cluster = make_cluster(config="event_exchange = true\n")
    first, *_ = cluster.start()
    channel = first.channel()
    for queue in ("in", "out", "federated", "events"):
        channel.queue_declare(queue, durable=True, arguments=QUORUM)
    channel.queue_bind("events", "amq.rabbitmq.event", "parameter.set")
    shovel = {"src-uri": "amqp://", "src-queue": "in", "dest-uri": "amqp://", "dest-queue": "out", "reconnect-delay": 1}
    first.api("PUT", "parameters/shovel/%2F/s", {"value": shovel})
    cluster["b"].api("PUT", "parameters/federation-upstream/%2F/up", {"value": {"uri": "amqp://", "queue": "out"}})
    first.api("PUT", "policies/%2F/p", {"pattern": "^federated$", "definition": {"federation-upstream": "up"}})
    for node in cluster:
        eventually(lambda node=node: len(runners(node, "shovels", "state")), 1)
    eventually(lambda: runners(first, "federation-links", "status") == [describe(first, "federated")["leader"]])
    # Each node publishes its events by itself, so they have no order.
    eventually(lambda: count(channel, "events"), 2)
    events = [channel.basic_get("events", auto_ack=True)[1].headers for _ in range(2)]
    told = sorted((it["node"], it["user_who_performed_action"]) for it in events)
    assert (told, count(channel, "events")) == ([("leveret@a", "guest"), ("leveret@b", "guest")], 0)

    [name] = runners(first, "shovels", "state")
    survivor = cluster.without(cluster[name])[0]
    survivor.api("DELETE", "shovels/vhost/%2F/s/restart")
    cluster[name].kill()
    channel = survivor.channel()
    channel.basic_publish("", "in", "m")
    assert next(channel.consume("federated", inactivity_timeout=60))[2] == b"m"
    eventually(lambda: len(runners(survivor, "shovels", "state")), 1)

    cluster.start(cluster[name])
    eventually(lambda: runners(survivor, "shovels", "state"), [name])
    eventually(lambda: survivor.get("queues/%2F/in")["consumers"], 1)


def test_a_deleted_queue_has_one_event_that_names_the_user(make_cluster):
    cluster = make_cluster(config="event_exchange = true\n")
    first, second, third = cluster.start()
    channel = first.channel()
    channel.queue_declare("events", durable=True)
    channel.queue_bind("events", "amq.rabbitmq.event", "queue.deleted")
    for name, arguments in ("classic", {}), ("quorum", QUORUM), ("over-http", {}), ("own", QUORUM):
        channel.queue_declare(name, durable=True, arguments=arguments)
    channel.basic_consume("classic", print)
    with pytest.raises(ChannelClosedByBroker, match="in use"):
        third.channel().queue_delete("classic", if_unused=True)
    for name in "classic", "quorum":
        second.channel().queue_delete(name)
    third.api("DELETE", "queues/%2F/over-http")
    channel.queue_delete("own")
    eventually(lambda: count(channel, "events"), 4)
    events = [channel.basic_get("events", auto_ack=True)[1].headers for _ in range(4)]
    assert {it["name"]: (it["node"], it["user_who_performed_action"]) for it in events} == {
        "classic": ("leveret@b", "guest"),
        "quorum": ("leveret@b", "guest"),
        "over-http": ("leveret@c", "guest"),
        "own": ("leveret@a", "guest"),
    }
