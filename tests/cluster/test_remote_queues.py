"""Queues on other nodes than their clients: large and many, behind stalled or broken links, and under alarms."""

import hashlib
import random
import threading
from contextlib import contextmanager, suppress

import amqp
import pika
import pytest
from pika.exceptions import ChannelClosedByBroker, NackError

from messages import PERSISTENT, consume, count, wait_until
from processes import eventually
from queues import dead_letters_to, declare_on, unique
from running import PATIENCE

MIB = 1 << 20


def declare(node, durable=True, **arguments):
    """A new queue, whose home is this node."""
    name = unique("remote")
    with node.connect() as connection:
        declare_on(node, connection.channel(), name, durable=durable, arguments=arguments)
    return name


def publish_once_reachable(channel, queue, body):
    def is_confirmed():
        with suppress(NackError):
            channel.basic_publish("", queue, body, PERSISTENT)
            return True
        return False

    eventually(is_confirmed)


def memory_used(node):
    return node.get(f"nodes/leveret@{node}")["mem_used"]


@contextmanager
def flood(node, queue, total):
    """Publishes so many bytes without confirms, from a thread. Gives a function that says whether it has finished."""
    with node.connect_py_amqp() as connection:
        channel, message = connection.channel(), amqp.Message(bytes(32 << 10))

        def publish():
            for _ in range(total // len(message.body)):
                channel.basic_publish(message, routing_key=queue)

        thread = threading.Thread(target=publish, daemon=True)
        thread.start()
        yield lambda: not thread.is_alive()
        thread.join(PATIENCE)
        assert not thread.is_alive()


def test_messages_of_every_size_cross_two_links_whole_and_in_order(cluster):
    a, b, c = cluster
    queue, publisher, consumer = declare(a), b.channel(), c.channel()
    sizes = [0, 1, 65_000, 65_536, 100, 262_144, 262_145, MIB, 7, 24 * MIB, 300_000, 2]
    bodies = [random.Random(size).randbytes(size) for size in sizes]
    digests = [hashlib.sha256(body).digest() for body in bodies]
    headers = {"large": "h" * 100_000}
    for body in bodies * 2:
        publisher.basic_publish("", queue, body, pika.BasicProperties(delivery_mode=2, headers=headers))
    fetched = [consumer.basic_get(queue, auto_ack=True) for _ in bodies]
    assert [hashlib.sha256(body).digest() for _, _, body in fetched] == digests
    assert all(properties.headers == headers for _, properties, _ in fetched)
    got = consume(consumer, queue, auto_ack=True)
    wait_until(consumer, lambda: len(got) == len(bodies))
    assert [hashlib.sha256(body).digest() for _, body in got] == digests


def test_a_stalled_link_pauses_only_its_publishers_and_fills_no_memory(cluster):
    a, b, c = cluster
    stalled, other = declare(a, **{"x-max-length": 1}), declare(c)
    bystander = b.channel()
    bystander.basic_publish("", stalled, b"opens the session")
    count(bystander, stalled)
    before = memory_used(b)
    cluster.network.stall(a, b, kinds=["data"])
    with flood(b, stalled, 128 * MIB) as has_finished:
        # On a slow machine the link may time out first, and the rest is then dropped.
        eventually(lambda: has_finished() or any(it["state"] == "flow" for it in b.get("connections")))
        for number in range(20):
            bystander.basic_publish("", other, b"%d" % number, PERSISTENT)
        assert count(bystander, other) == 20
        assert memory_used(b) - before < 48 * MIB
        cluster.network.heal()


def test_consumers_behind_a_stalled_link_leave_the_messages_to_others(cluster):
    a, b, _ = cluster
    queue, size, total = declare(a), 256 << 10, 384
    # Each connection has credit for several deliveries, so together they could take all.
    stalled = [b.connect().channel() for _ in range(50)]
    for channel in stalled:
        for _ in range(8):
            channel.basic_consume(queue, lambda *_: None)
    local = a.channel()
    cluster.network.stall(a, b, kinds=["data"])
    for _ in range(total):
        local.basic_publish("", queue, bytes(size))
    assert count(local, queue) > total // 2
    local.queue_delete(queue)


def test_a_lost_link_nacks_cancels_and_requeues_and_an_old_ack_settles_nothing_new(cluster):
    a, b, _ = cluster
    fetched, consumed = declare(a), declare(a)
    channel, cancels = b.channel(), []
    channel.add_on_cancel_callback(cancels.append)
    for queue in (fetched, consumed):
        channel.basic_publish("", queue, b"first", PERSISTENT)
    old_tag = channel.basic_get(fetched)[0].delivery_tag
    got = consume(channel, consumed)
    wait_until(channel, lambda: got)

    cluster.network.cut(a, b, kinds=["data"])
    wait_until(channel, lambda: cancels)
    with pytest.raises(NackError):
        channel.basic_publish("", fetched, b"lost", PERSISTENT)
    home = a.channel()
    eventually(lambda: (count(home, fetched), count(home, consumed)), (1, 1))

    cluster.network.heal()
    publish_once_reachable(channel, fetched, b"second")
    method, _, body = channel.basic_get(fetched)
    assert (body, method.redelivered) == (b"first", True)
    channel.basic_ack(old_tag)
    channel.basic_ack(channel.basic_get(fetched)[0].delivery_tag)
    channel.close()
    assert [home.basic_get(fetched, auto_ack=True)[2] for _ in range(2)] == [b"first", None]


def test_dead_letters_wait_for_a_target_that_cannot_be_reached(cluster):
    a, b, _ = cluster
    target = declare(b)
    source = declare(a, **{"x-message-ttl": 0, **dead_letters_to(target)})
    cluster.network.cut(a, b, kinds=["data"])
    publisher, receiver = a.channel(), b.channel()
    for number in range(5):
        publisher.basic_publish("", source, b"%d" % number)
    # This waits for the same session, so the dead letters have been refused by the time that it is.
    with pytest.raises(ChannelClosedByBroker, match=r"404.*leveret@b"):
        count(publisher, target)
    cluster.network.heal()
    eventually(lambda: count(receiver, target), 5)
    assert sorted(receiver.basic_get(target, auto_ack=True)[2] for _ in range(5)) == [b"0", b"1", b"2", b"3", b"4"]


def test_dead_letters_behind_a_stalled_link_wait_in_their_queue_and_let_others_pass(cluster):
    a, b, _ = cluster
    far, near = declare(b), declare(a)
    to_far, to_near = (declare(a, **{"x-message-ttl": 0, **dead_letters_to(target)}) for target in (far, near))
    channel, receiver = a.channel(), b.channel()
    assert count(channel, far) == 0
    cluster.network.stall(a, b, kinds=["data"])
    # This is more than any reactor lets be under way.
    for _ in range(24):
        channel.basic_publish("", to_far, bytes(MIB))
    channel.basic_publish("", to_near, b"")
    eventually(lambda: count(channel, near), 1)
    cluster.network.heal()
    # On a slow machine the link may have timed out, which can repeat some.
    eventually(lambda: count(receiver, far) >= 24)
    for queue in (to_far, far):
        channel.queue_delete(queue)


def test_a_global_prefetch_is_exact_over_three_nodes(cluster):
    queues, channel = [declare(node) for node in cluster], cluster["b"].channel()
    for queue in queues * 30:
        channel.basic_publish("", queue, b"")
    channel.basic_qos(prefetch_count=7, global_qos=True)
    got, acked = [], 0
    for queue in queues:
        channel.basic_consume(queue, lambda _, method, *__: got.append(method))
    for batch in [7, 1, 3, 7, 7, 2]:
        wait_until(channel, lambda acked=acked: len(got) >= acked + 7)
        assert sum(count(channel, queue) for queue in queues) == 90 - acked - 7
        acked += batch
        channel.basic_ack(got[acked - 1].delivery_tag, multiple=True)
    channel.basic_qos(prefetch_count=0, global_qos=True)
    wait_until(channel, lambda: len(got) == 90)


def test_one_publish_reaches_thousands_of_remote_queues(cluster):
    a, b, _ = cluster
    vhost, total = unique("many"), 2000
    queues = [f"q{number}" for number in range(total)]
    a.api("PUT", f"vhosts/{vhost}")
    a.api("PUT", f"permissions/{vhost}/guest", {"configure": ".*", "write": ".*", "read": ".*"})
    with a.connect_py_amqp(vhost) as connection:
        declarer = connection.channel()
        for queue in queues:
            declarer.queue_declare(queue, auto_delete=False, nowait=True)
            declarer.queue_bind(queue, "amq.fanout", nowait=True)
        declarer.queue_declare(queues[-1], passive=True)
    channel = b.channel(vhost=vhost)
    for body in (b"1", b"2"):
        channel.basic_publish("amq.fanout", "", body)
    lists = [consume(channel, queue) for queue in queues[::10]]
    wait_until(channel, lambda: all(len(got) == 2 for got in lists))
    assert {tuple(body for _, body in got) for got in lists} == {(b"1", b"2")}
    channel.close()
    eventually(lambda: b.get(f"vhosts/{vhost}").get("messages_ready"), 2 * total)
    a.api("DELETE", f"vhosts/{vhost}")


def test_the_http_api_uses_a_queue_through_any_node(cluster):
    a, b, c = cluster
    queue = declare(a)
    route = f"queues/%2F/{queue}"
    for payload in "xyz":
        message = {"routing_key": queue, "payload": payload, "payload_encoding": "string", "properties": {}}
        assert b.api("POST", "exchanges/%2F/amq.default/publish", message) == {"routed": True}

    def get(node, ackmode):
        messages = node.api("POST", f"{route}/get", {"count": 2, "ackmode": ackmode, "encoding": "auto"})
        return [(message["payload"], message["redelivered"]) for message in messages]

    assert get(c, "ack_requeue_true") == [("x", False), ("y", False)]
    assert get(c, "ack_requeue_false") == [("x", True), ("y", True)]
    assert b.call("DELETE", f"{route}?if-empty=true").status_code == 400
    b.api("DELETE", f"{route}/contents")
    b.api("DELETE", f"{route}?if-empty=true")
    assert c.call("GET", route).status_code == 404


def test_an_alarm_blocks_only_those_who_publish_to_its_node(make_cluster):
    cluster = make_cluster("ab")
    a, b = cluster
    a.config = 'disk_free_limit = "1000000 GB"'
    cluster.start()
    full, other = declare(a, durable=False), declare(b, durable=False)
    eventually(lambda: b.call("GET", "health/checks/alarms").status_code, 503)

    connection, events = b.connect(), []
    connection.add_on_connection_blocked_callback(lambda _, frame: events.append(frame.method.reason))
    connection.add_on_connection_unblocked_callback(lambda *_: events.append("unblocked"))
    channel, sent = connection.channel(), 0
    # The API may know of the alarm before a ping has brought it.
    while not events:
        channel.basic_publish("", full, b"")
        connection.process_data_events(0.1)
        sent += 1
        assert sent < 10 * PATIENCE
    assert events == ["low on disk on node leveret@a"]
    channel.basic_publish("", other, b"blocked")
    bystander = b.channel()
    bystander.basic_publish("", other, b"passes")
    assert count(bystander, other) == 1

    a.stop()
    wait_until(channel, lambda: events[-1] == "unblocked")
    assert count(channel, other) == 2


def test_a_home_that_stops_confirms_all_that_it_has_stored(cluster):
    a, b, _ = cluster
    queue, channel, confirmed = declare(a), b.channel(), 0
    stop = threading.Thread(target=a.stop)
    with pytest.raises(NackError):
        while True:
            channel.basic_publish("", queue, b"%d" % confirmed, PERSISTENT)
            confirmed += 1
            if confirmed == 20:
                stop.start()
    stop.join()
    cluster.start(a)
    # One more only if its sync took longer than a stop waits.
    assert count(a.channel(), queue) - confirmed in (0, 1)
