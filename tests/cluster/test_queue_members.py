"""How an operator sees and steers the members of replicated queues."""

from urllib.parse import quote

import pika
import pytest

from messages import PERSISTENT
from processes import eventually
from queues import QUORUM, names, shows

CHECKS = "health/checks"


def declare(node, vhost, queue, bodies=(), arguments=QUORUM):
    """Returns the channel, and the queue's route."""
    channel = node.channel(vhost=vhost)
    channel.queue_declare(queue, durable=True, arguments=arguments)
    for body in bodies:
        channel.basic_publish("", queue, body, PERSISTENT)
    return channel, f"queues/{quote(vhost, safe='')}/{queue}"


def peeked(node, route):
    return [item["payload"] for item in node.get(f"{route}/peek")["items"]]


def failing(node, check):
    return [queue["name"] for queue in node.call("GET", f"{CHECKS}/{check}").json().get("queues", [])]


def test_figures_peeks_consumers_and_metrics_follow_the_leader(cluster, vhost):
    _, route = declare(cluster["a"], vhost, "q", ["one", "two", "three"], {**QUORUM, "x-single-active-consumer": True})
    shows(cluster["b"], route, members=names(*cluster), online=names(*cluster), state="running")
    old = cluster[cluster["b"].get(route)["node"]]
    others = cluster.without(old)
    for node in others:
        channel = node.channel(vhost=vhost)
        channel.basic_qos(prefetch_count=1)
        channel.basic_consume("q", lambda *_: None, consumer_tag=f"on-{node}")
    figures = {"messages_ready": 2, "messages_unacknowledged": 1, "single_active_consumer_tag": f"on-{others[0]}"}
    for node in cluster:
        shows(node, route, **figures)

    old.kill()
    for node in others:
        shows(node, route, members=names(*cluster), online=names(*others), state="running", consumers=2, **figures)
        eventually(lambda node=node: peeked(node, route), ["two", "three"])
    status = f"queues/quorum/{vhost}/q/status"
    eventually(lambda: sorted(row["Raft State"] for row in others[0].get(status)), ["follower", "leader", "nodedown"])
    labels = f'{{vhost="{vhost}",queue="q"}}'
    for name, expected in (
        ("leveret_queue_leader", {"0", "1"}),
        ("leveret_queue_members_online", {"2"}),
        ("rabbitmq_queue_messages", {None, "3"}),
    ):
        eventually(lambda name=name: {node.metrics().get(name + labels) for node in others}, expected)
    assert others[0].get(route)["replication"]["elections"] >= 1


def test_a_policy_mirrors_a_live_queue_and_a_delayed_exchange_has_members(cluster, vhost):
    a, b, c = cluster
    channel, route = declare(a, vhost, "q", ["kept"], {})
    assert "members" not in b.get(route)
    policy = f"policies/{vhost}/ha"
    assert b.call("PUT", policy, {"pattern": "q", "definition": {"ha-mode": "exactly"}}).status_code == 400
    b.api("PUT", policy, {"pattern": "q", "definition": {"ha-mode": "all", "ha-sync-mode": "automatic"}})
    assert c.get(policy)["inert_keys"] == ["ha-sync-mode"]
    shows(c, route, type="classic", members=names(a, b, c), online=names(a, b, c), messages=1)
    assert c.call("DELETE", f"queues/quorum/{vhost}/q/replicas/delete", {"node": "leveret@b"}).status_code == 400

    b.api("PUT", policy, {"pattern": "q", "definition": {"ha-mode": "nodes", "ha-params": ["leveret@c"]}})
    shows(a, route, leader="leveret@c", members=names(c), messages=1)
    b.api("DELETE", policy)
    assert channel.basic_get("q", auto_ack=True)[2] == b"kept"

    channel.exchange_declare("later", "x-delayed-message", durable=True, arguments={"x-delayed-type": "fanout"})
    channel.basic_publish("later", "", "waits", pika.BasicProperties(headers={"x-delay": 3_600_000}))
    shows(b, f"exchanges/{vhost}/later", members=names(a, b, c), online=names(a, b, c))
    eventually(lambda: peeked(c, f"exchanges/{vhost}/later"), ["waits"])


@pytest.mark.parametrize(
    ("definition", "key"),
    [
        ({"ha-params": 2}, "ha-params"),
        ({"ha-sync-mode": "automatic"}, "ha-sync-mode"),
        ({"ha-mode": "all", "ha-params": 2}, "ha-params"),
        ({"ha-mode": "all", "ha-sync-mode": "sometimes"}, "ha-sync-mode"),
        ({"ha-mode": "all", "ha-sync-batch-size": 0}, "ha-sync-batch-size"),
        ({"ha-mode": "all", "ha-promote-on-failure": "never"}, "ha-promote-on-failure"),
        ({"ha-mode": "all", "ha-promote-on-shutdown": 1}, "ha-promote-on-shutdown"),
    ],
)
def test_a_policy_with_a_wrong_ha_key_is_refused(cluster, vhost, definition, key):
    response = cluster["b"].call("PUT", f"policies/{vhost}/ha", {"pattern": "", "definition": definition})
    assert response.status_code == 400 and f"policy key '{key}'" in response.text


def test_an_operator_policy_says_how_many_members_a_queue_has(cluster, vhost):
    a, b, c = cluster
    inert = {"ha-sync-mode": "manual", "ha-sync-batch-size": 1, "ha-promote-on-failure": "when-synced"}
    for kind, count in [("policies", 2), ("operator-policies", 3)]:
        definition = {"ha-mode": "exactly", "ha-params": count} | inert
        a.api("PUT", f"{kind}/{vhost}/ha", {"pattern": "", "definition": definition})
    _, route = declare(a, vhost, "q", [], {})
    shows(b, route, members=names(a, b, c), effective_policy_definition=definition)


def test_a_queue_without_a_majority_shows_it_and_is_deleted_only_by_force(cluster, vhost):
    a, b, c = cluster
    _, route = declare(a, vhost, "q", ["m"])
    change = f"queues/quorum/{vhost}/q/replicas"
    assert a.call("POST", f"{change}/add", {"node": "leveret@nobody"}).status_code == 400
    eventually(lambda: a.call("DELETE", f"{change}/delete", {"node": "leveret@b"}).status_code, 202)
    shows(b, route, members=names(a, c), online=names(a, c), messages=1)
    eventually(lambda: [failing(node, "node-is-quorum-critical").count("q") for node in cluster], [1, 0, 1])

    c.kill()
    for node in (a, b):
        shows(node, route, state="minority", leader=None, members=names(a, c), online=names(a), messages=None)
    assert failing(b, f"quorum-queues-without-elected-leaders/vhost/{vhost}") == ["q"]
    assert failing(b, f"quorum-queues-without-elected-leaders/vhost/{vhost}/pattern/other") == []
    assert b.call("DELETE", "cluster/nodes/c").status_code == 409
    assert b.call("DELETE", f"{change}/delete", {"node": "leveret@a"}).status_code == 503
    assert b.call("DELETE", route).status_code == 503
    assert b.call("DELETE", f"{route}?force=true").status_code == 204
    assert a.call("GET", route).status_code == 404


def test_the_members_of_removed_nodes_are_replaced(make_cluster):
    cluster = make_cluster("abcde")
    a, b, c, d, e = cluster.start()
    cluster.heal()
    _, route = declare(e, "/", "q", ["kept"], {})
    a.api("PUT", "policies/%2F/ha", {"pattern": "q", "definition": {"ha-mode": "nodes", "ha-params": ["c", "d", "e"]}})
    shows(a, route, members=names(c, d, e), online=names(c, d, e))
    a.api("PUT", "policies/%2F/ha", {"pattern": "q", "definition": {"ha-mode": "exactly", "ha-params": 3}})

    a.admin("cluster", "remove", "e")
    assert "leveret@e" not in a.get(route)["members"]
    eventually(lambda: len(a.get(route)["online"]), 3)
    d.kill()
    eventually(lambda: a.nodes("state")["d"], "down")
    eventually(lambda: a.call("DELETE", "cluster/nodes/d").status_code, 202)
    shows(b, route, members=names(a, b, c), online=names(a, b, c))
    eventually(lambda: sorted(a.nodes("state")), ["a", "b", "c"])
    a.admin("cluster", "rebalance")
    assert b.channel().basic_get("q", auto_ack=True)[2] == b"kept"
