"""The stalls that only a cluster has, seen through any node."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from processes import eventually
from queues import QUORUM, declare_replicated, describe


@pytest.fixture
def queue(cluster):
    """A quorum queue with all its members: its name, its leader's node, and the other two."""
    name, leader, *others = declare_replicated(cluster, QUORUM)
    yield name, leader, others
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
    with ThreadPoolExecutor() as pool:
        confirmed = pool.submit(channel.basic_publish, "", name, b"waits")
        # The leader counts a message before it is committed.
        eventually(lambda: describe(leader, name)["messages"], 2)
        time.sleep(0.5)
        cluster.network.release(leader, slow)
        confirmed.result()

    def waits(node):
        found = stalls(node, "slow_follower", began, 0.25)
        return [(it["node"], it["vhost"], it["queue"], it["detail"]) for it in found]

    # A slow disk adds stalls of its own.
    expected = (f"leveret@{leader}", "/", name, f"a commit waited for node {slow}")
    for node in cluster:
        eventually(lambda node=node: expected in waits(node))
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
    (leader, other, third), began = cluster.roles(), time.time()
    # An election that falls within a pause of the node is not listed, so this one must outlast any pause.
    cluster.network.stall(other, third)
    leader.kill()
    eventually(lambda: other.sees_up([third]), False)
    cluster.network.heal()
    eventually(lambda: "the definitions had no leader" in [it["detail"] for it in stalls(other, "election", began, 0)])
