"""Traces and the firehose through any node."""

import json

from messages import PERSISTENT, fill
from queues import QUORUM, dead_letters_to, names, wait_for_members


def trace(node, match):
    response = node.call("POST", "trace/%2F", {"match": [match], "seconds": 60}, stream=True)
    assert response.status_code == 200, response.text
    return response


def until(response, *awaited):
    """The steps so far, once each of these has come. They are given as some of their fields."""
    steps = []
    for step in map(json.loads, response.iter_lines(chunk_size=None)):
        steps.append(step)
        if all(any(fields.items() <= it.items() for it in steps) for fields in awaited):
            break
    return steps


def test_a_message_is_followed_across_three_nodes_and_through_replication(cluster):
    a, b, c = cluster
    fill(c, "traced-parked", [])
    arguments = QUORUM | dead_letters_to("traced-parked")
    b.channel().queue_declare("traced", durable=True, arguments=arguments)
    [leader] = names(wait_for_members(a, "traced"))
    with trace(c, "routing_key=traced") as response:
        a.channel().basic_publish("", "traced", "m", PERSISTENT)
        channel = c.channel()
        channel.basic_reject(next(channel.consume("traced"))[0].delivery_tag, requeue=False)
        channel = a.channel()
        channel.basic_ack(next(channel.consume("traced-parked"))[0].delivery_tag)
        steps = until(response, {"step": "acked"}, {"step": "stored", "queue": "traced"})

    assert {step["message"] for step in steps} == {1}
    first, third = "leveret@a", "leveret@c"
    told = [(step["step"], step.get("queue"), step["node"]) for step in steps]
    # The followers may have stored it before the leader, and a delivery does not wait for the disk.
    stored = [("stored", "traced", leader), ("stored", "traced-parked", third)]
    assert stored[0] in told
    assert [step for step in told if step not in stored] == [
        ("published", None, first),
        ("routed", None, first),
        ("queued", "traced", leader),
        ("replicated", "traced", leader),
        ("confirmed", None, first),
        ("delivered", "traced", third),
        ("rejected", "traced", third),
        ("dead_lettered", "traced", leader),
        ("queued", "traced-parked", third),
        ("delivered", "traced-parked", first),
        ("acked", "traced-parked", first),
    ]


def test_a_trace_says_which_node_it_misses(cluster):
    with trace(cluster["a"], "type=none") as response:
        cluster["c"].kill()
        assert until(response, {"step": "node_missing"})[-1]["node"] == "leveret@c"


def test_the_firehose_has_the_clients_of_every_node(cluster):
    a, b, c = cluster
    a.api("PUT", "vhosts/firehose", {"tracing": True})
    watcher = c.channel(vhost="firehose")
    watcher.queue_declare("copies", exclusive=True)
    watcher.queue_bind("copies", "amq.rabbitmq.trace", "#")
    a.channel(vhost="firehose").queue_declare("q")
    b.channel(vhost="firehose").basic_publish("", "q", "m")
    assert a.channel(vhost="firehose").basic_get("q", auto_ack=True)[2] == b"m"
    copies = watcher.consume("copies", auto_ack=True)
    seen = {(method.routing_key, copy.headers["node"]) for method, copy, _ in (next(copies) for _ in range(2))}
    assert seen == {("publish.", "leveret@b"), ("deliver.q", "leveret@a")}
    a.api("DELETE", "vhosts/firehose")
