"""The audit trail of a cluster: each change has one line, on the node that was asked."""

import json

from audit_trail import JSON_LOG, ROUTES_OF_CLUSTERS, fill_route, has, only
from messages import fill
from processes import eventually
from queues import QUORUM, wait_for_members
from running import leveret


def audited(cluster):
    """Every audit line so far, with the node that has it as `on`. An export shows that a log has caught up."""
    lines = []
    for node in cluster:
        if node.running:
            exports = node.log.count("definitions.exported")
            node.get("definitions")
            eventually(lambda node=node, exports=exports: node.log.count("definitions.exported") > exports)
        text = node.log_path.read_text().rpartition("\n")[0]
        lines += [json.loads(line) | {"on": node.name} for line in text.splitlines() if '"audit":' in line]
    return lines


def test_each_change_is_logged_once_by_the_node_that_was_asked(make_cluster):
    a, b, c = cluster = make_cluster(config=JSON_LOG)
    cluster.heal()
    only(audited(cluster), "user.created", target_user="guest", via="start")
    only(audited(cluster), "cluster.founded", nodes="a,b,c")
    assert sum(has(line, audit="node.joined") for line in audited(cluster)) == 2

    b.api("PUT", "users/alice", {"password": "sesame", "tags": "administrator"})
    c.api("PUT", "permissions/%2F/alice", {"configure": ".*", "write": ".*", "read": ".*"})
    b.login = c.login = ("alice", "sesame")
    for queue in ("by-amqp", "by-http"):
        fill(a, queue, ["one", "two", "three"])
    a.channel().queue_declare("replicated", durable=True, arguments=QUORUM)
    channel = b.channel()
    channel.queue_purge("by-amqp")
    channel.queue_delete("by-amqp")
    channel.queue_delete("replicated")
    c.admin("discard", "by-http", "--match", "body=two")
    c.admin("purge", "by-http")
    c.admin("remove", "queue", "by-http")
    b.channel().queue_declare("idle", durable=True, arguments={"x-expires": 200})
    b.logged('"expiry"')

    lines = audited(cluster)
    for event, queue, expected in [
        ("user.created", {"target_user": "alice"}, {"on": "b", "user": "guest"}),
        ("permission.set", {"target_user": "alice"}, {"on": "c", "user": "guest"}),
        ("queue.purged", {"queue": "by-amqp"}, {"on": "b", "user": "alice", "messages": 3}),
        ("queue.deleted", {"queue": "by-amqp"}, {"on": "b", "user": "alice", "via": "amqp"}),
        ("queue.deleted", {"queue": "replicated"}, {"on": "b", "user": "alice"}),
        ("messages.discarded", {"queue": "by-http"}, {"on": "c", "user": "alice", "messages": 1}),
        ("queue.purged", {"queue": "by-http"}, {"on": "c", "user": "alice", "messages": 2}),
        ("queue.deleted", {"queue": "by-http"}, {"on": "c", "user": "alice", "from": "127.0.0.1"}),
        ("queue.deleted", {"queue": "idle"}, {"on": "b", "via": "broker"}),
    ]:
        assert has(only(lines, event, **queue), **expected)

    # A node that catches up does not log the changes again.
    c.stop()
    a.api("PUT", "vhosts/shop", {})
    cluster.heal()
    only(audited(cluster), "vhost.created", vhost="shop")

    # Without a majority nobody knows whether a change will take effect.
    b.kill()
    c.kill()
    assert a.call("DELETE", "vhosts/shop").status_code == 503
    only(audited(cluster), "request.in_doubt", user="guest", vhost="shop", on="a")
    a.stop()
    assert leveret("cluster", "recover", "--data-dir", a.data_dir, "--yes", env={"USER": "oncall"}).returncode == 0
    for _ in range(2):
        cluster.start(a)
        only(audited(cluster), "cluster.recovered", user="oncall", via="command", node="a")
        a.stop()


def test_every_route_of_a_cluster_says_who_did_what(make_cluster):
    a, b, _ = cluster = make_cluster(config=JSON_LOG)
    cluster.heal()
    walked = set()

    def walk(route, parts, body, event, **fields):
        before = audited(cluster)
        b.api(*fill_route(route, *parts), body)
        lines = [line for line in audited(cluster) if line not in before]
        assert has(only(lines, event, **fields), on="b", user="guest")
        walked.add(route)

    for queue in ("q", "r"):
        a.channel().queue_declare(queue, durable=True, arguments=QUORUM | {"x-queue-leader-locator": "client-local"})
        wait_for_members(a, queue)
    walk("POST rebalance/queues", [], None, "queue.leader_requested")
    one, changed = "queues/quorum/:vhost/:queue/replicas", "queue.members_changed"
    walk(f"DELETE {one}/delete", ["/", "q"], {"node": "leveret@c"}, changed, queue="q", members="a,b")
    wait_for_members(a, "q", count=2)
    walk(f"POST {one}/add", ["/", "q"], {"node": "leveret@c"}, changed, queue="q", members="a,b,c")
    every, grow = "queues/quorum/replicas/on/:node", {"vhost_pattern": ".*", "queue_pattern": ".*", "strategy": "all"}
    walk(f"DELETE {every}/shrink", ["c"], None, changed, queue="r", members="a,b")
    walk(f"POST {every}/grow", ["c"], grow, changed, queue="r", members="a,b,c")

    d = cluster.new_node("d")
    walk("PUT cluster/nodes/:node", ["d"], {"address": d.address}, "node.added", node="d", address=d.address)
    walk("DELETE cluster/nodes/:node", ["d"], None, "node.removal_requested", node="d")
    eventually(lambda: bool(only(audited(cluster), "node.removed", node="d")))
    walk("POST cluster/nodes/:node/drain", ["c"], None, "node.drained", node="c")
    assert walked == ROUTES_OF_CLUSTERS
