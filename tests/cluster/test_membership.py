"""Nodes that are added, drained, removed and replaced while the cluster serves."""

import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import pika
import pytest

from messages import fill, take_all
from processes import eventually
from running import refusal

# The first byte of the key of a node's row among the stored definitions.
ROW_OF_A_NODE = 12


def queues(node):
    return {queue["name"]: queue["node"].removeprefix("leveret@") for queue in node.get("queues")}


def is_listening(node):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", node.amqp_port)) == 0


def test_a_cluster_grows_and_shrinks(make_cluster):
    (a,) = cluster = make_cluster("a")
    cluster.start()
    fill(a, "first", ["kept"])
    client = a.channel()

    # One is started before it is added, and one after.
    b = cluster.new_node("b")
    b.start()
    b.logged(f"`leveret cluster add b={b.address}` adds it")
    assert a.admin("cluster", "add", f"b={b.address}") == ""
    cluster.start(b)
    a.logged("--peers lacks b")
    c = cluster.new_node("c")
    for _ in range(2):
        b.admin("cluster", "add", f"c={c.address}")
    assert b.nodes("role") == {"a": "voter", "b": "voter", "c": "awaited"}
    refusal(a.attempt("cluster", "add", f"d={c.address}"))
    cluster.heal()
    client.queue_declare("first", passive=True)

    table = [line.split() for line in c.admin("cluster", "status").splitlines()]
    assert ["majority", "yes"] in table
    assert [row[:5] for row in table[-3:]] == [[node.name, node.address, "voter", "up", "ready"] for node in cluster]
    assert c.admin("list", "queues").split()[-1] == "leveret@a"
    assert "leveret@a, leveret@b, leveret@c" in c.admin("status")

    # The founder goes, once its messages have.
    refusal(b.attempt("cluster", "remove", "nobody"))
    refusal(a.attempt("cluster", "remove", "a"))
    assert "message" in refusal(b.attempt("cluster", "remove", "a"))
    assert take_all(c, "first") == ["kept"]
    b.admin("cluster", "remove", "a")
    assert "removed" in a.refusal()
    a.start()
    assert "removed" in a.refusal()
    eventually(lambda: c.nodes("role"), {"b": "voter", "c": "voter"})
    assert queues(c) == {}

    # The name can be used again, with an empty directory.
    shutil.rmtree(a.data_dir)
    c.admin("cluster", "add", f"a={a.address}")
    cluster.heal()

    # A node that is down is removed only by force, and learns of it when it returns.
    fill(c, "lost", ["lost"])
    c.kill()
    eventually(lambda: a.nodes("state")["c"], "down")
    refusal(a.attempt("cluster", "remove", "c"))
    a.admin("cluster", "remove", "c", "--force")
    assert queues(a) == {}
    c.start()
    assert "removed" in c.refusal()
    fill(a, "lost", ["anew"])
    assert take_all(b, "lost") == ["anew"]


def test_a_removal_waits_for_a_message_that_is_confirmed_after_its_check(make_cluster):
    cluster = make_cluster(proxied=True)
    cluster.heal()
    leader, asked, leaving = cluster.roles()
    fill(leaving, "q", [])

    # The node that is asked finds the queue empty, and its job is then held up on the way to the leader.
    def has_sent_a_job():
        recorded = list(cluster.network.recording.items())
        sent = [data for (link, _), data in recorded if (link.opener, link.kind) == (asked.name, "catalog")]
        return any(bytes([ROW_OF_A_NODE, 1]) + leaving.name.encode() in data for data in sent)

    cluster.network.recording = {}
    cluster.network.stall_one_way(asked, leader, ["catalog"])
    with ThreadPoolExecutor() as pool:
        removal = pool.submit(asked.call, "DELETE", f"cluster/nodes/{leaving}")
        eventually(has_sent_a_job)
        fill(leaving, "q", ["just in time"])
        cluster.network.heal()
    assert removal.result().status_code == 202
    result = asked.attempt("cluster", "remove", leaving.name, "--timeout", "1")
    assert result.returncode == 1 and "is still waiting for" in result.stderr

    # A restart does not end this drain.
    leaving.stop()
    leaving.start()
    leaving.logged("is drained")
    assert not is_listening(leaving)
    eventually(lambda: asked.nodes("messages")[leaving.name], 1)
    eventually(lambda: asked.nodes("state")[leaving.name], "up")
    assert asked.channel().basic_get("q", auto_ack=True)[2] == b"just in time"
    assert "removed" in leaving.refusal()


def test_a_drained_node_has_no_clients_and_serves_its_queues_until_a_restart_ends_the_drain(cluster):
    a, b, c = cluster
    fill(b, "drained", ["before"])
    client = b.connect()
    try:
        a.admin("cluster", "drain", "b", "--timeout", "120")
        with pytest.raises(pika.exceptions.ConnectionClosedByBroker, match="320"):
            client.channel()
        eventually(lambda: is_listening(b), False)
        assert not b.is_ready()
        assert c.nodes("drained") == {"a": False, "b": True, "c": False}
        fill(a, "drained", ["during"])
    finally:
        b.restart()
    cluster.heal()
    assert take_all(b, "drained") == ["before", "during"]


def test_a_node_replaces_itself_after_a_wipe_or_a_copy(make_cluster):
    a, b, c = cluster = make_cluster()
    cluster.start()
    for node in cluster:
        fill(node, f"of {node}", [node.name])

    # A copy keeps its messages. This one is on another machine, of which the others' --peers know nothing.
    b.stop()
    b.peer_port = cluster.reserve_port()
    b.address = f"localhost:{b.peer_port}"
    shutil.copytree(b.data_dir, copy := cluster.folder / "copy")
    shutil.rmtree(b.data_dir)
    b.data_dir = copy
    cluster.heal()
    b.logged("is a copy")
    assert a.nodes("address")["b"] == b.address
    assert take_all(a, "of b") == ["b"]

    # A blank node gets its queues back, empty.
    a.kill()
    old = a.data_dir.rename(cluster.folder / "old")
    cluster.heal()
    assert queues(a) == {"of a": "a", "of b": "b", "of c": "c"}
    assert take_all(a, "of a") == []
    eventually(lambda: ["come back empty" in node.log for node in cluster], [True, False, False])

    # Its old directory has been replaced meanwhile, and so must join too.
    a.stop()
    a.data_dir = old
    cluster.heal()
    a.logged("is joining")
    assert take_all(c, "of a") == ["a"]

    # Both are voters in full: they are a majority without the third.
    c.kill()
    eventually(lambda: a.call("PUT", "vhosts/later").ok)
    assert b.get("vhosts/later")["name"] == "later"
