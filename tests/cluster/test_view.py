"""The HTTP API and the metrics of each node cover the whole cluster, and go on when a node does not answer."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.parse import quote

import pika
import pytest

from authority import Authority
from messages import PERSISTENT
from processes import eventually
from queues import declare_on

ALL = {"configure": ".*", "write": ".*", "read": ".*"}
QUORUM_OF_ONE = {"x_queue_type": "quorum", "x_quorum_initial_group_size": 1}
GET_ONE = {"count": 1, "ackmode": "ack_requeue_true"}


def declare(node, vhost, queue, bodies=(), **arguments):
    """Makes a durable queue on this node, and returns the channel."""
    channel = node.channel(vhost=vhost)
    declare_on(node, channel, queue, vhost, arguments={key.replace("_", "-"): it for key, it in arguments.items()})
    for body in bodies:
        channel.basic_publish("", queue, body, PERSISTENT)
    return channel


def fields(row, *names):
    return tuple(row.get(name) for name in names)


def listed(node, route, *names, **query):
    return [fields(row, *names) for row in node.get(route, params=query)]


def publish(node, vhost, key):
    return node.call("POST", f"exchanges/{vhost}/amq.default/publish", {"routing_key": key, "payload": "by HTTP"})


def add_user(node, vhost, tags):
    name = f"{vhost}-{tags}"
    node.api("PUT", f"users/{name}", {"password": "secret", "tags": tags, "permissions": {vhost: ALL}})
    return name, "secret"


def close_reason(connection):
    with pytest.raises(pika.exceptions.ConnectionClosedByBroker) as closed:
        connection.sleep(60)
    return closed.value.reply_code, closed.value.reply_text


def test_queues_of_all_nodes_are_sorted_paged_and_added_up(cluster, vhost):
    a, b, c = cluster
    for node, count in ((a, 2), (b, 3), (c, 1)):
        declare(node, vhost, f"on-{node}", ["abcd"] * count, **QUORUM_OF_ONE)
    by_depth = {"sort": "messages", "sort_reverse": "true", "columns": "name,node", "page": 1, "page_size": 2}
    deepest = [{"name": "on-b", "node": "leveret@b"}, {"name": "on-a", "node": "leveret@a"}]
    for node in cluster:
        eventually(lambda node=node: node.get(f"queues/{vhost}", params=by_depth)["items"], deepest)
        eventually(lambda node=node: node.get(f"vhosts/{vhost}")["message_stats"]["publish"], 6)
        eventually(lambda node=node: node.get(f"exchanges/{vhost}/amq.default")["message_stats"]["publish_in"], 6)
        eventually(lambda node=node: [it["messages_ready"] for it in node.get(f"history/{vhost}")[-1:]], [6])
    expected = ("running", 12, "leveret@b", ["leveret@b"], ["leveret@b"])
    shown = ("state", "message_bytes", "leader", "members", "online")
    eventually(lambda: fields(c.get(f"queues/{vhost}/on-b"), *shown), expected)
    eventually(lambda: set(c.get(f"queues/{vhost}/on-b")) == set(b.get(f"queues/{vhost}/on-b")))
    eventually(lambda: {node for (node,) in listed(a, "reactors", "node")}, {f"leveret@{node}" for node in cluster})
    assert len({node.get("cluster-name")["name"] for node in cluster}) == 1


def test_each_page_of_a_list_is_that_part_of_the_whole_list(cluster, vhost):
    for number, node in enumerate([*cluster] * 3):
        channel = declare(node, vhost, f"q{number}", ["m"] * (number % 4))
        channel.basic_qos(prefetch_count=1 + number % 2)
        channel.basic_consume(f"q{number}", print, consumer_tag=f"tag{-number % 5}")

    def pages_agree(route, columns, query):
        query = {"columns": columns, **query}
        pages = [cluster["a"].get(route, params={"page": page, "page_size": 2, **query}) for page in (1, 2, 3)]
        whole = cluster["b"].get(route, params=query)
        assert {(page["total_count"], page["filtered_count"]) for page in pages} == {(9, len(whole))}
        return [row for page in pages for row in page["items"]] == whole[:6]

    for route, columns, sort, name in (
        (f"queues/{vhost}", "name,messages,consumers", "messages", "q[2-8]"),
        (f"queues/{vhost}", "name,messages,consumers", "node", "q[2-8]"),
        (f"consumers/{vhost}", "queue.name,active,prefetch_count", "consumer_tag", "q[2-8]"),
        (f"vhosts/{vhost}/channels", "name,node,consumer_count", "prefetch_count", "guest"),
    ):
        for query in ({}, {"sort": sort}, {"sort": sort, "sort_reverse": "true", "name": name, "use_regex": "true"}):
            eventually(partial(pages_agree, route, columns, query))


def test_rates_of_a_remote_queue_are_shown(cluster, vhost):
    a, b, c = cluster
    declare(b, vhost, "q")
    channel = c.channel(vhost=vhost)

    def rates_are_positive():
        channel.basic_publish("", "q", "m")
        rows = [a.get(f"queues/{vhost}/q"), a.get(f"vhosts/{vhost}")]
        return all(row["message_stats"]["publish_details"]["rate"] > 0 for row in rows)

    eventually(rates_are_positive)


def test_users_see_and_close_only_their_own_connections_on_other_nodes(cluster, vhost):
    a, b, c = cluster
    own, other = add_user(a, vhost, "management"), add_user(a, vhost, "policymaker")
    connections = [node.channel(login, vhost).connection for node, login in ((b, own), (c, own), (c, other))]
    for kind in ("connections", "channels"):
        route = f"vhosts/{vhost}/{kind}"
        eventually(lambda route=route: len(a.get(route)), 3)
        eventually(lambda route=route: sorted(it["node"] for it in a.get(route, auth=own)), ["leveret@b", "leveret@c"])
    eventually(lambda: len(a.get(f"connections/username/{other[0]}")), 1)
    name = quote(c.get(f"connections/username/{other[0]}")[0]["name"], safe="")
    for method, route in (
        ("GET", f"connections/{name}"),
        ("GET", f"connections/{name}/channels"),
        ("GET", f"channels/{name}%20(1)"),
        ("DELETE", f"connections/{name}"),
    ):
        eventually(lambda method=method, route=route: a.call(method, route, auth=own).status_code, 401)
    eventually(lambda: a.get(f"channels/{name}%20(1)", auth=other)["node"], "leveret@c")
    eventually(lambda: a.call("GET", "connections/nobody").status_code, 404)

    eventually(lambda: a.call("DELETE", f"connections/username/{own[0]}", auth=own, headers={"X-Reason": "moving"}).ok)
    assert [close_reason(it) for it in connections[:2]] == [(320, "CONNECTION_FORCED - moving")] * 2
    eventually(lambda: listed(a, f"vhosts/{vhost}/connections", "user"), [(other[0],)])


def test_the_single_active_consumer_is_marked_wherever_it_is(cluster, vhost):
    a = cluster["a"]
    declare(a, vhost, "q", x_single_active_consumer=True)
    channels = {node.name: node.channel(vhost=vhost) for node in cluster}
    for tag in "bca":
        channels[tag].basic_consume("q", print, consumer_tag=tag)
    for number, active in enumerate("bca"):
        expected = [(tag, tag == active) for tag in sorted("bca"[number:])]
        for node in cluster:
            eventually(lambda node=node: listed(node, f"consumers/{vhost}", "consumer_tag", "active"), expected)
            eventually(lambda node=node: node.get(f"queues/{vhost}/q")["single_active_consumer_tag"], active)
        channels[active].basic_cancel(active)


def test_messages_and_drops_of_another_node_are_read(cluster, vhost):
    a, b, c = cluster
    bodies = [str(number) * 200_000 for number in range(5)]
    route, channel = f"queues/{vhost}/caf%E9", b.channel(vhost=vhost)
    b.api("PUT", route, {})
    b.api("POST", f"bindings/{vhost}/e/amq.fanout/q/caf%E9", {})
    for body in bodies:
        channel.basic_publish("amq.fanout", "", body)
    eventually(lambda: [it["payload"] for it in a.get(f"{route}/peek?truncate=200000")["items"]] == bodies)
    eventually(lambda: a.call("GET", f"{route}/peek?count=101").status_code, 400)
    assert len(c.api("POST", f"{route}/get", GET_ONE)) == 1
    assert fields(b.get(route), "messages_ready", "messages_unacknowledged") == (5, 0)

    channel.exchange_declare("later", "x-delayed-message", arguments={"x-delayed-type": "fanout"})
    channel.basic_publish("later", "", "soon", pika.BasicProperties(headers={"x-delay": 600_000}))
    eventually(lambda: [it["payload"] for it in a.get(f"exchanges/{vhost}/later/peek")["items"]], ["soon"])

    for node in (b, c):
        node.channel(vhost=vhost).basic_publish("", f"lost on {node}", "m")
    drops = [("leveret@b", "lost on b"), ("leveret@c", "lost on c")]
    eventually(lambda: listed(a, f"drops/{vhost}", "node", "routing_key", sort="node"), drops)


def test_metrics_count_a_queue_on_its_home_alone(cluster, vhost):
    a, b, _ = cluster
    declare(b, vhost, "q")
    a.channel(vhost=vhost).basic_publish("", "q", "m")
    series = f'rabbitmq_queue_messages{{vhost="{vhost}",queue="q"}}'
    assert [node.metrics().get(series) for node in cluster] == [None, "1", None]
    assert any(re.match(r'rabbitmq_identity_info\{rabbitmq_node="leveret@b"', name) for name in b.metrics())
    eventually(lambda: fields(a.metrics(), "leveret_node_ready", 'leveret_peer_up{peer="leveret@c"}'), ("1", "1"))
    eventually(lambda: float(a.metrics().get('leveret_peer_round_trip_seconds{peer="leveret@c"}', 0)) > 0)


def test_changes_of_one_user_through_two_nodes_do_not_undo_each_other(cluster, vhost):
    a, b, c = cluster
    name, _ = add_user(a, vhost, "management")
    together = threading.Barrier(2)

    def change(node, limit, value):
        together.wait()
        node.api("PUT", f"user-limits/{name}/{limit}", {"value": value})

    with ThreadPoolExecutor(2) as threads:
        for value in range(1, 11):
            list(threads.map(change, (b, c), ("max-connections", "max-channels"), (value, value)))
            assert a.get(f"user-limits/{name}")[0]["value"] == {"max-connections": value, "max-channels": value}


def test_definitions_go_out_through_one_node_and_in_through_another(cluster, vhost):
    a, b, c = cluster
    declare(a, vhost, "q").queue_bind("q", "amq.direct", "key")
    exported = b.get(f"definitions/{vhost}")
    assert "leveret@" not in str(exported)
    c.api("DELETE", f"queues/{vhost}/q")
    c.api("POST", f"definitions/{vhost}", exported)
    assert a.get(f"definitions/{vhost}") == exported
    whole = c.get("definitions")
    assert c.address not in str(whole)
    a.api("POST", "definitions", whole)


@pytest.mark.parametrize("fault", ["kill", "pause"])
def test_the_api_goes_on_without_a_node(cluster, vhost, fault):
    a, b, c = cluster
    declare(b, vhost, "near", ["m"])
    declare(c, vhost, "away", ["m"] * 2, **QUORUM_OF_ONE)
    eventually(lambda: a.get(f"vhosts/{vhost}")["messages"], 3)
    getattr(c, fault)()

    assert ("leveret@c", False) in listed(a, "nodes", "name", "running")
    queues = [("away", "down", None, []), ("near", "running", 1, None)]
    eventually(lambda: listed(a, f"queues/{vhost}", "name", "state", "messages", "online"), queues)
    eventually(lambda: listed(a, f"vhosts/{vhost}/connections", "node"), [("leveret@b",)])
    eventually(lambda: a.nodes("state")["c"], "down")
    assert (a.nodes("messages")["c"], a.get("nodes/c")["running"]) == (None, False)
    assert a.get(f"vhosts/{vhost}")["cluster_state"]["leveret@c"] == "nodedown"
    assert a.metrics()['leveret_peer_state{peer="leveret@c",state="down"}'] == "1"
    route = f"queues/{vhost}/away"
    answers = [
        a.call("GET", f"{route}/peek"),
        a.call("POST", f"{route}/get", GET_ONE),
        a.call("DELETE", f"{route}/contents"),
        a.call("DELETE", route),
        a.call("DELETE", f"{route}?force=true&if-empty=true"),
        publish(a, vhost, "away"),
        a.call("GET", "nodes/leveret@c/memory"),
        a.call("GET", "healthchecks/node/leveret@c"),
        a.call("GET", "health/checks/node-is-quorum-critical"),
    ]
    assert [answer.status_code for answer in answers] == [503] * len(answers)
    assert a.call("DELETE", f"{route}?force=true", auth=add_user(a, vhost, "management")).status_code == 401
    assert a.call("DELETE", f"{route}?force=true").status_code == 204

    cluster.heal()
    eventually(lambda: listed(c, f"queues/{vhost}", "name", "messages"), [("near", 1)])
    eventually(lambda: listed(a, "nodes", "running"), [(True,)] * 3)


def test_a_node_without_a_majority_shows_its_own_and_changes_nothing(cluster, vhost):
    a, b, _ = cluster
    declare(a, vhost, "own", ["m"])
    declare(b, vhost, "other", ["m"])
    cluster.network.isolate(a)
    eventually(lambda: a.get("overview")["has_majority"], False)
    assert "majority" in a.call("GET", "health/checks/is-in-service").json()["reason"]
    assert listed(a, f"queues/{vhost}", "name", "state", "messages") == [("other", "down", None), ("own", "running", 1)]
    assert a.call("PUT", f"queues/{vhost}/own", {"durable": True}).status_code == 204
    changes = [
        ("PUT", f"users/{vhost}", {"tags": ""}),
        ("PUT", f"queues/{vhost}/new", {}),
        ("DELETE", f"queues/{vhost}/own"),
    ]
    with ThreadPoolExecutor(3) as threads:
        answers = list(threads.map(lambda change: a.call(*change), changes))
    assert [(it.status_code, "majority" in it.json()["reason"]) for it in answers] == [(503, True)] * 3


def test_the_only_member_of_a_quorum_queue_is_critical(cluster, vhost):
    a, b, _ = cluster
    declare(b, vhost, "q", **QUORUM_OF_ONE)
    for node, expected in ((a, False), (b, True)):
        queues = node.call("GET", "health/checks/node-is-quorum-critical").json().get("queues", [])
        assert ((vhost, "q") in [fields(queue, "virtual_host", "name") for queue in queues]) == expected


def test_changes_of_nodes_that_cannot_be_made_are_refused(cluster, vhost):
    a, b, _ = cluster
    declare(b, vhost, "q", ["m"])
    for method, route, body, status in (
        ("PUT", "Bad%20Name", {"address": "127.0.0.1:1"}, 400),
        ("PUT", "d", {"address": "no port"}, 400),
        ("PUT", "d", {}, 400),
        ("PUT", "d", {"address": b.address}, 409),
        ("PUT", "b", {"address": a.address}, 409),
        ("PUT", "leveret@b", {"address": b.address}, 204),
        ("POST", "d/drain", None, 404),
        ("DELETE", "d", None, 404),
        ("DELETE", "a", None, 409),
        ("DELETE", "b", None, 409),
    ):
        assert a.call(method, f"cluster/nodes/{route}", body).status_code == status, (method, route, body)
    assert a.nodes("leaving") == {"a": False, "b": False, "c": False}


def test_long_answers_and_alarms_cross_links_with_tls(make_cluster):
    a, b, c = cluster = make_cluster(config='[peer_tls]\ncertificate = "node.pem"\nkey = "node.key"\nca = "ca.pem"\n')
    Authority(cluster.folder, "ca").issue("node", "/CN=node")
    c.config = f'disk_free_limit = "1000 PB"\n{c.config}'
    cluster.start()
    eventually(
        lambda: a.call("GET", "health/checks/alarms").json().get("alarms"), [{"node": "leveret@c", "resource": "disk"}]
    )
    assert [node.call("GET", "health/checks/local-alarms").status_code for node in (a, c)] == [200, 503]

    body = "0123456789" * 100_000
    declare(b, "/", "q", [body])
    with ThreadPoolExecutor(12) as threads:
        route = f"queues/%2F/q/peek?truncate={len(body)}"
        list(threads.map(eventually, [lambda: a.get(route)["items"][0]["payload"] == body] * 12))
