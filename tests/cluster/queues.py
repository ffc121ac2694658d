"""Declaring queues, and asking any node where they are."""

import secrets
from urllib.parse import quote

from processes import eventually, wait_for

QUORUM = {"x-queue-type": "quorum"}
STREAM = {"x-queue-type": "stream"}


def unique(prefix):
    return f"{prefix}-{secrets.token_hex(4)}"


def names(*nodes):
    """As the API lists them."""
    return sorted(f"leveret@{node}" for node in nodes)


def dead_letters_to(queue):
    return {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue}


def describe(node, queue, vhost="/"):
    return node.get(f"queues/{quote(vhost, safe='')}/{queue}")


def shows(node, route, **expected):
    """Waits until the object at this route has these fields."""
    eventually(lambda: {field: node.get(route).get(field) for field in expected}, expected)


def declare_on(node, channel, queue, vhost="/", durable=True, arguments=None):
    """Declares a new, unreplicated queue whose home is this node. The channel must be one of that node and vhost."""
    channel.queue_declare(queue, durable=durable, arguments=arguments)
    # A node that a busy machine has made suspect gets no new queue.
    while node.peers and describe(node, queue, vhost)["node"] != f"leveret@{node}":
        channel.queue_delete(queue)
        channel.queue_declare(queue, durable=durable, arguments=arguments)


def wait_for_members(node, queue, vhost="/", count=3):
    """Waits until the queue has a leader and so many members, which are all online. Returns the leader."""

    def leader():
        row = describe(node, queue, vhost)
        assert row["leader"] and len(row["online"]) == len(row["members"]) == count
        return node.cluster[row["leader"]]

    return wait_for(leader)


def declare_replicated(cluster, arguments):
    """Returns a new queue with a member on each node, its leader and the two other nodes."""
    queue = unique("replicated")
    cluster["a"].channel().queue_declare(queue, durable=True, arguments=arguments)
    leader = wait_for_members(cluster["a"], queue)
    return queue, leader, *cluster.without(leader)
