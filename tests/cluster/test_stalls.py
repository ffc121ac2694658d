"""The stalls that only a cluster has, seen through any node."""

import threading
import time
import uuid

import pytest

from processes import eventually


@pytest.fixture
def queue(cluster):
    """A quorum queue with all its members: its name, its leader's node, and the other two."""
    name = f"stalls-{uuid.uuid4().hex[:8]}"
    channel = cluster["a"].channel()
    channel.queue_declare(name, durable=True, arguments={"x-queue-type": "quorum"})
    channel.basic_publish("", name, b"waits for a leader")
    eventually(lambda: len(cluster["a"].get(f"queues/%2F/{name}")["online"]), 3)
    leader = cluster[cluster["a"].get(f"queues/%2F/{name}")["leader"]]
    yield name, leader, [node for node in cluster if node is not leader]
    cluster.heal()
    cluster["a"].api("DELETE", f"queues/%2F/{name}")


def stalls(node, cause, since, seconds):
    found = node.get(f"stalls?since={since * 1000:.0f}")
    return [it for it in found if it["cause"] == cause and it["length"] >= seconds * 1e6]


def test_a_slow_follower_is_named_once_a_commit_needs_it(cluster, queue):
    name, leader, (slow, absent) = queue
    channel, began = leader.channel(), time.time()
    channel.basic_publish("", name, b"opens the session")
    cluster.network.stall(leader, absent, kinds=["replication"])
    cluster.network.stall(leader, slow, kinds=["replication"])
    threading.Timer(0.5, cluster.network.release, [leader, slow]).start()
    channel.basic_publish("", name, b"waits")
    for node in cluster:
        eventually(lambda node=node: bool(stalls(node, "slow_follower", began, 0.25)))
        stall = stalls(node, "slow_follower", began, 0.25)[0]
        assert (stall["node"], stall["vhost"], stall["queue"]) == (f"leveret@{leader}", "/", name)
        assert stall["detail"] == f"a commit waited for node {slow}"
    assert "node" in absent.admin("list", "stalls").splitlines()[0].split()
    assert {it["node"] for it in absent.admin("top", "--json")["reactors"]} == {f"leveret@{it}" for it in cluster}


def test_an_election_lasts_from_the_old_leaders_last_word_and_that_node_knows_its_pause(cluster, queue):
    name, leader, (follower, other) = queue
    channel, began = follower.channel(), time.time()
    channel.basic_publish("", name, b"before")
    leader.pause()
    channel.basic_publish("", name, b"waits for the next leader")
    leader.resume()
    # A node is not given up for half a second, and the vote itself takes only milliseconds.
    eventually(lambda: any(it["queue"] for it in stalls(other, "election", began, 0.4)))
    eventually(lambda: f"leveret@{leader}" in [it["node"] for it in stalls(other, "descheduled", began, 0.3)])


def test_the_definitions_have_elections_too(cluster):
    leader = cluster[cluster["a"].get("cluster")["leader"]]
    other, began = next(node for node in cluster if node is not leader), time.time()
    leader.kill()
    eventually(lambda: "the definitions had no leader" in [it["detail"] for it in stalls(other, "election", began, 0)])
