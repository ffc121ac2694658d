"""Each feature of a queue holds across a kill of its leader, and when a live queue becomes replicated."""

import shutil
import time
from pathlib import Path

import pika
import pytest
from pika.exceptions import ChannelClosedByBroker, NackError

from messages import consume, consume_all, count, take_all, wait_until
from processes import Cluster, eventually
from queues import QUORUM, dead_letters_to, describe, unique, wait_for_members

DATA = Path(__file__).parents[1] / "data"
HOUR = 3_600_000


@pytest.fixture(scope="module")
def own_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("features"), proxied=True) as cluster:
        a, _, _ = cluster.start()
        a.api("PUT", "policies/%2F/mirrored", {"pattern": "^mirrored-", "definition": {"ha-mode": "all"}})
        yield cluster


@pytest.fixture
def cluster(own_cluster):
    own_cluster.heal()
    yield own_cluster
    own_cluster.end_test()


def declare(node, prefix="mirrored", auto_delete=False, **arguments):
    """A new durable queue that this node leads, or is the home of. Underscores in the arguments stand for dashes."""
    arguments = {name.replace("_", "-"): value for name, value in arguments.items()}
    while True:
        name = unique(prefix)
        with node.connect() as connection:
            connection.channel().queue_declare(name, durable=True, auto_delete=auto_delete, arguments=arguments)
        if prefix in ("mirrored", "quorum"):
            wait_for_members(node, name)
        # On a busy machine another node may have got it.
        if describe(node, name)["node"] == f"leveret@{node}":
            return name


def publish(channel, queue, *bodies, **properties):
    for body in bodies:
        channel.basic_publish("", queue, str(body), pika.BasicProperties(**properties))


def wait_for(channel, got, length):
    """Returns the bodies, once there are that many."""
    wait_until(channel, lambda: len(got) >= length)
    return [body.decode() for _, body in got]


def gather(node, queue, length):
    """Takes messages until so many different ones have come, and all that were there. A failover may repeat a dead letter."""
    with node.connect() as connection:
        channel = connection.channel()
        waiting, got = count(channel, queue), consume(channel, queue, bytes.decode, auto_ack=True)
        wait_until(channel, lambda: len(got) >= waiting and len({body for _, body in got}) >= length)
    return list(dict.fromkeys(body for _, body in got))


def is_gone(node, queue):
    return node.call("GET", f"queues/%2F/{queue}").status_code == 404


def test_order_priorities_limits_and_counts_outlive_the_leader(cluster):
    a, b, c = cluster
    channel, dead = b.channel(), declare(c)
    ranked = declare(a, x_max_priority=255)
    for priority in (1, 200, 1, 255, 0):
        publish(channel, ranked, f"{priority}:{count(channel, ranked)}", priority=priority)
    short = declare(a, x_max_length=2, **dead_letters_to(dead))
    publish(channel, short, "s1", "s2", "s3")
    full = declare(a, x_max_length=2, x_overflow="reject-publish-dlx", **dead_letters_to(dead))
    publish(channel, full, "f1", "f2")
    counted = declare(a, "quorum", x_delivery_limit=2, **QUORUM, **dead_letters_to(dead))
    publish(channel, counted, "poison")
    for _ in range(2):
        channel.basic_reject(channel.basic_get(counted)[0].delivery_tag)
    purged = declare(a, x_queue_mode="lazy")
    quick = b.connect().channel()
    publish(quick, purged, *(str(n).ljust(1000) for n in range(3000)))
    assert quick.queue_purge(purged).method.message_count == 3000
    publish(channel, purged, "after")
    assert count(channel, counted) == 1

    a.kill()
    assert take_all(c, ranked) == ["255:3", "200:1", "1:0", "1:2", "0:4"]
    publish(channel, short, "s4")
    assert take_all(c, short) == ["s3", "s4"]
    with pytest.raises(NackError):
        publish(channel, full, "f3")
    assert take_all(c, full) == ["f1", "f2"]
    method, properties, _ = channel.basic_get(counted)
    assert (method.redelivered, properties.headers) == (True, {"x-delivery-count": 2})
    channel.basic_reject(method.delivery_tag)
    assert take_all(c, purged) == ["after"]
    assert sorted(gather(b, dead, 4)) == ["f3", "poison", "s1", "s2"]


def test_deadlines_delays_and_retries_outlive_the_leader(cluster):
    a, b, c = cluster
    channel, dead, late = b.channel(), declare(a), declare(c)
    brief = declare(a, **dead_letters_to(dead))
    retried = declare(a, "quorum", x_delayed_retry_type="all", x_delayed_retry_min=2000, **QUORUM)
    with a.connect() as connection:
        arguments = {"x-delayed-type": "fanout"}
        connection.channel().exchange_declare(late, "x-delayed-message", durable=True, arguments=arguments)
    channel.queue_bind(late, late)

    start = time.monotonic()
    publish(channel, brief, "lasting", expiration=str(HOUR))
    publish(channel, brief, "brief", expiration="2000")
    for body, delay in (("never", HOUR), ("delayed", 2000)):
        channel.basic_publish(late, "", body, pika.BasicProperties(headers={"x-delay": delay}))
    publish(channel, retried, "retried")
    channel.basic_reject(channel.basic_get(retried)[0].delivery_tag)
    count(channel, retried)

    a.kill()
    arrivals = {}

    def note(channel, method, _, body):
        arrivals.setdefault(body.decode(), time.monotonic() - start)
        channel.basic_ack(method.delivery_tag)

    for queue in (dead, late, retried):
        channel.basic_consume(queue, note)
    eventually(lambda: channel.connection.process_data_events(0) or set(arrivals), {"brief", "delayed", "retried"})
    assert min(arrivals.values()) >= 2
    assert take_all(c, brief) == ["lasting"]


def test_consumers_keep_their_deliveries_and_their_places(cluster):
    a, b, c = cluster
    publisher, first, second = b.channel(), b.channel(), c.channel()
    single, exclusive = declare(a, x_single_active_consumer=True), declare(a)
    passing = declare(a, auto_delete=True)
    active, standby = consume(first, single), consume(second, single)
    alone, idle = consume(first, exclusive, exclusive=True), consume(second, passing, consumer_tag="idle")
    publish(publisher, single, 1)
    wait_for(first, active, 1)

    a.kill()
    with pytest.raises(ChannelClosedByBroker, match="exclusive use"):
        consume(c.channel(), exclusive)
    for queue in (single, exclusive, passing):
        publish(publisher, queue, 2)
    assert wait_for(first, active, 2) == ["1", "2"]
    assert (wait_for(first, alone, 1), wait_for(second, idle, 1)) == (["2"], ["2"])
    first.basic_ack(active[0][0].delivery_tag)
    first.close()
    assert wait_for(second, standby, 1) == ["2"]
    assert standby[0][0].redelivered
    assert not is_gone(b, passing)
    second.basic_cancel("idle")
    eventually(lambda: is_gone(b, passing))


def test_timeouts_and_deletions_go_on_under_the_next_leader(cluster):
    a, b, c = cluster
    channel, impatient, deleted = b.channel(), declare(a), declare(a)
    orphaned = declare(a, auto_delete=True)
    consume(a.channel(), orphaned)
    unused, slow = declare(a, "quorum", **QUORUM), c.channel()
    publish(channel, deleted, "kept")
    publish(channel, impatient, "held")
    a.api("PUT", f"policies/%2F/{unused}", {"pattern": unused, "definition": {"expires": 2000}})
    held = consume(slow, impatient, arguments={"x-consumer-timeout": 2000})

    a.kill()
    with pytest.raises(ChannelClosedByBroker, match="not empty"):
        b.channel().queue_delete(deleted, if_empty=True)
    assert channel.queue_delete(deleted, if_unused=True).method.message_count == 1
    with pytest.raises(ChannelClosedByBroker, match="timed out"):
        wait_for(slow, held, 2)
    assert gather(b, impatient, 1) == ["held"]
    eventually(lambda: [is_gone(b, queue) for queue in (deleted, orphaned, unused)], [True] * 3)


def test_a_policy_comes_and_goes_on_a_live_queue(cluster):
    a, b, c = cluster
    dead = unique("live")
    retry = {"x_delayed_retry_type": "returned", "x_delayed_retry_min": HOUR}
    queue = declare(a, "live", x_queue_mode="lazy", x_max_priority=2, **retry, **dead_letters_to(dead))
    publisher, near, far = b.channel(), a.channel(), c.channel()
    publisher.queue_declare(dead, durable=True)
    bodies = [str(n).ljust(2000) for n in range(400)]
    quick = a.connect().channel()
    for n, body in enumerate(bodies):
        publish(quick, queue, body, delivery_mode=1 + n % 2)
    assert count(quick, queue) == len(bodies)
    far.basic_nack(far.basic_get(queue)[0].delivery_tag)
    got = {}
    for channel in (near, far):
        channel.basic_qos(prefetch_count=2)
        got[channel] = consume(channel, queue)
        wait_for(channel, got[channel], 2)
    publish(publisher, queue, "urgent", priority=2)

    a.api("PUT", "policies/%2F/live", {"pattern": "^live-", "definition": {"ha-mode": "all"}})
    publish(publisher, queue, "last")
    near.basic_reject(got[near][0][0].delivery_tag, requeue=False)
    assert wait_for(near, got[near], 3) == [*bodies[1:3], "urgent"]
    for name in (queue, dead):
        wait_for_members(b, name)
    near.close()

    a.kill()
    far.basic_ack(got[far][1][0].delivery_tag, multiple=True)
    assert wait_for(far, got[far], 4) == [*bodies[3:5], "urgent", bodies[2]]
    assert gather(b, dead, 1) == [bodies[1]]
    cluster.heal()
    b.api("DELETE", "policies/%2F/live")
    eventually(lambda: len(describe(b, queue).get("members", [])) <= 1)
    far.basic_ack(got[far][3][0].delivery_tag, multiple=True)
    assert wait_for(far, got[far], 6)[4:] == bodies[5:7]
    assert consume_all(a, queue) == [*bodies[7:], "last"]
    # The one that waits for its retry is still there.
    assert publisher.queue_purge(queue).method.message_count == 1


def test_dead_letters_that_wait_are_copied_and_outlive_the_leader(cluster):
    a, b, c = cluster
    dead = unique("mirrored")
    arguments = {"x_dead_letter_strategy": "at-least-once", "x_overflow": "reject-publish", "x_message_ttl": 0}
    queue = declare(a, "lone", x_quorum_initial_group_size=1, **arguments, **QUORUM, **dead_letters_to(dead))
    # They are more than a queue keeps in memory, and have no target yet.
    bodies, quick = [str(n).ljust(8000) for n in range(1000)], a.connect().channel()
    publish(quick, queue, *bodies)
    assert count(quick, queue) == 0

    for node in (b, c):
        a.api("POST", f"queues/quorum/%2F/{queue}/replicas/add", {"node": f"leveret@{node}"})
    wait_for_members(b, queue)
    a.kill()
    b.channel().queue_declare(dead, durable=True)
    assert sorted(gather(c, dead, len(bodies))) == sorted(bodies)


def test_the_queues_of_the_first_release_gain_members(make_cluster):
    a, b, c = cluster = make_cluster()
    shutil.copytree(DATA / "broker-format-1", b.data_dir)
    cluster.start()
    wait_for_members(a, "counted")
    a.api("PUT", "policies/%2F/all", {"pattern": "^(deep|ranked)$", "definition": {"ha-mode": "all"}, "priority": 99})
    # Wherever that finds the copying, it begins again or is complete.
    b.kill()
    cluster.heal()
    for queue in ("deep", "ranked", "counted"):
        wait_for_members(a, queue)

    b.wipe()
    assert take_all(a, "ranked") == ["high", "low"]
    assert [int(body) for body in consume_all(c, "deep")] == list(range(1, 400))
    assert c.channel().basic_get("counted")[1].headers == {"x-delivery-count": 1}
