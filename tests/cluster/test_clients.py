"""What an AMQP client sees of definitions, limits and its own node, in a cluster that is whole or cut apart."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pika
import pytest
from pika import frame, spec
from pika.exceptions import ChannelClosedByBroker, ConnectionClosedByBroker, NackError

from messages import count
from processes import eventually
from queues import declare_on, unique
from running import PATIENCE


def promptly(open_one):
    """Opens a connection or a channel again if that took a second, after which a busy node counts as having none."""
    for _ in range(10):
        start = time.monotonic()
        opened = open_one()
        if time.monotonic() - start < 1:
            break
        opened.close()
    return opened


class Tenant:
    """A vhost and a user of one name, which are the test's own."""

    def __init__(self, node):
        self.name = unique("tenant")
        node.api("PUT", f"vhosts/{self.name}")
        node.api("PUT", f"users/{self.name}", {"password": "secret", "tags": ""})
        node.api("PUT", f"permissions/{self.name}/{self.name}", {"configure": ".*", "write": ".*", "read": ".*"})

    def connect(self, node):
        return node.connect((self.name, "secret"), self.name)

    def channel(self, node):
        return node.channel((self.name, "secret"), self.name)

    def try_to_connect(self, node):
        """Returns nothing if a limit refuses it."""
        try:
            return promptly(lambda: self.connect(node))
        except pika.exceptions.ProbableAccessDeniedError as error:
            assert "connection limit" in str(error)
            return None


@pytest.fixture
def tenant(cluster):
    return Tenant(cluster["a"])


@contextmanager
def refused(code, text="", error=ChannelClosedByBroker):
    with pytest.raises(error) as raised:
        yield
    assert raised.value.reply_code == code and text in raised.value.reply_text


def closed(code, text):
    return refused(code, text, ConnectionClosedByBroker)


def test_every_node_gives_clients_one_cluster_name(cluster, tenant):
    names = {tenant.connect(node)._impl.server_properties["cluster_name"] for node in cluster}
    assert names == {node.get("cluster-name")["name"] for node in cluster} == {"leveret@a"}


def test_an_exclusive_queue_belongs_to_one_connection_of_one_node(make_cluster):
    """The first connections of fresh nodes have the same number on each."""
    a, b, c = make_cluster().start()
    channels = [node.channel() for node in (a, b, c)]
    names = [channel.queue_declare("", exclusive=True).method.queue for channel in channels]
    assert len(set(names)) == 3
    with refused(405):
        channels[1].queue_declare(names[0], passive=True)
    channels[2].connection.close()
    channels[1].connection.close()
    assert [queue["name"] for queue in b.get("queues")] == names[:1]

    # A drain closes the clients of that node alone, and its queues are still served.
    declare_on(a, channels[0], "kept")
    other = b.channel()
    b.api("POST", "cluster/nodes/a/drain")
    with closed(320, "maintenance"):
        channels[0].connection.sleep(PATIENCE)
    other.basic_publish("", "kept", "after the drain", mandatory=True)
    assert count(other, "kept") == 1
    eventually(lambda: [queue["name"] for queue in b.get("queues")], ["kept"])


@pytest.mark.parametrize("limits", ["vhost-limits", "user-limits"])
def test_a_connection_limit_counts_every_node(cluster, tenant, limits):
    a, b, c = cluster
    a.api("PUT", f"{limits}/{tenant.name}/max-connections", {"value": 2})
    first, _ = tenant.connect(a), tenant.connect(b)
    assert [tenant.try_to_connect(node) for node in cluster] == [None] * 3
    first.close()
    assert tenant.try_to_connect(c)


def test_racing_connections_never_pass_a_limit(cluster, tenant):
    for limits in ("vhost-limits", "user-limits"):
        cluster["a"].api("PUT", f"{limits}/{tenant.name}/max-connections", {"value": 4})
    with ThreadPoolExecutor(12) as pool:
        admitted = sum(map(bool, pool.map(tenant.try_to_connect, 4 * list(cluster))))
    while tenant.try_to_connect(cluster["b"]):
        admitted += 1
    assert admitted == 4


def test_a_channel_limit_counts_every_node(cluster, tenant):
    a, b, c = cluster
    a.api("PUT", f"user-limits/{tenant.name}/max-channels", {"value": 2})
    first, _ = tenant.channel(a), tenant.channel(b)
    with closed(530, "has reached the limit (2)"):
        promptly(tenant.connect(c).channel)
    first.close()
    tenant.channel(c).queue_declare("usable", exclusive=True)


def test_a_client_need_not_wait_while_the_limits_are_checked(cluster, tenant):
    a, b, _ = cluster
    for limit in ("max-connections", "max-channels"):
        a.api("PUT", f"user-limits/{tenant.name}/{limit}", {"value": 5})
    methods = [
        (0, spec.Connection.StartOk({}, "PLAIN", f"\0{tenant.name}\0secret")),
        (0, spec.Connection.TuneOk(10, 8192, 0)),
        (0, spec.Connection.Open(tenant.name)),
        (1, spec.Channel.Open()),
        (1, spec.Exchange.Declare(exchange="amq.direct", passive=True)),
        (0, spec.Connection.Close(200, "", 0, 0)),
    ]
    replies, unread = [], b""
    with socket.create_connection(("127.0.0.1", b.amqp_port), PATIENCE) as client:
        client.sendall(b"AMQP\0\0\x09\x01" + b"".join(frame.Method(*method).marshal() for method in methods))
        while "Connection.CloseOk" not in replies:
            used, reply = frame.decode_frame(unread)
            if reply:
                replies.append(reply.method.NAME)
                unread = unread[used:]
            else:
                unread += client.recv(4096) or pytest.fail(f"closed after {replies}")
    assert replies[2:] == ["Connection.OpenOk", "Channel.OpenOk", "Exchange.DeclareOk", "Connection.CloseOk"]


def test_a_silent_node_counts_as_having_no_clients(cluster, tenant):
    a, b, c = cluster
    a.api("PUT", f"vhost-limits/{tenant.name}/max-connections", {"value": 1})
    tenant.connect(c)
    c.pause()
    tenant.connect(a)
    assert not tenant.try_to_connect(b)


def test_local_random_prefers_the_queues_of_the_publishers_node(cluster, tenant):
    a, b, c = (tenant.channel(node) for node in cluster)
    a.exchange_declare("near", "x-local-random")
    for channel, name in ((a, "a"), (b, "b")):
        declare_on(cluster[name], channel, f"on {name}", tenant.name)
        channel.queue_bind(f"on {name}", "near", "")

    def publish(channel):
        for _ in range(20):
            channel.basic_publish("near", "", "", mandatory=True)
        return [channel.queue_purge(queue).method.message_count for queue in ("on a", "on b")]

    assert (publish(a), publish(b)) == ([20, 0], [0, 20])
    assert 0 not in publish(c)
    c.queue_unbind("on a", "near", "")
    assert publish(a) == [0, 20]


def test_a_consumer_of_a_sharded_exchange_gets_a_shard_of_its_node(cluster, tenant):
    a, b, _ = cluster
    channel = tenant.channel(b)
    channel.exchange_declare("images", "x-modulus-hash", durable=True)
    policy = {"pattern": "^images$", "definition": {"shards-per-node": 2}, "apply-to": "exchanges"}
    a.api("PUT", f"policies/{tenant.name}/sharding", policy)
    for _ in range(4):
        channel.basic_consume("images", print)
    shards = {f"sharding: images - leveret@{node} - {index}": node for node in cluster for index in range(2)}
    consumers = {name: channel.queue_declare(name, passive=True).method.consumer_count for name in shards}
    assert consumers == {name: 2 if node is b else 0 for name, node in shards.items()}


def test_an_away_queue_cannot_be_declared_and_can_be_bound(cluster, tenant):
    a, b, c = cluster
    declare_on(c, tenant.channel(c), "away", tenant.name)
    c.stop()
    reason = f"home node 'leveret@c' of durable queue 'away' in vhost '{tenant.name}' is down or inaccessible"
    for options in ({"durable": True}, {"passive": True}):
        with refused(404, reason):
            tenant.channel(a).queue_declare("away", **options)
    channel = tenant.channel(b)
    channel.queue_bind("away", "amq.direct", "key")
    with pytest.raises(NackError):
        channel.basic_publish("amq.direct", "key", "refused", mandatory=True)
    cluster.heal()

    def depth():
        # A proxy that has failed to reach the home stays away for 250 ms more.
        with suppress(ChannelClosedByBroker):
            return tenant.channel(b).queue_declare("away", durable=True).method.message_count

    eventually(depth, 0)
    channel.basic_publish("amq.direct", "key", "taken", mandatory=True)
    assert count(channel, "away") == 1


def test_an_ok_that_changes_nothing_waits_for_a_node_that_is_behind(cluster, tenant):
    leader, _, behind = cluster.roles()
    first, second = tenant.channel(leader), tenant.channel(leader)
    first.exchange_declare("old")
    for node in cluster:
        cluster.network.stall(node, behind, kinds=["catalog"])

    def exchanges(node):
        return {exchange["name"] for exchange in node.get(f"exchanges/{tenant.name}")} & {"old", "new"}

    def after_the_repeat(change):
        change(channel := tenant.channel(leader))
        channel.close()
        return exchanges(behind) if behind.is_ready() else None

    with ThreadPoolExecutor(4) as pool:
        changes = [pool.submit(first.exchange_delete, "old"), pool.submit(second.exchange_declare, "new")]
        eventually(lambda: exchanges(leader), {"new"})
        repeats = (lambda channel: channel.exchange_delete("old"), lambda channel: channel.exchange_declare("new"))
        assert all(seen in (None, {"new"}) for seen in pool.map(after_the_repeat, repeats))
        assert all(change.result() for change in changes)


def test_a_node_that_is_cut_off_serves_its_own_queues_and_loses_its_exclusive_ones(cluster, tenant):
    a, _, c = cluster
    owner, plain = tenant.channel(c), tenant.channel(c)
    owner.queue_declare("private", exclusive=True)

    def begin(channel):
        channel.exchange_declare("orders", durable=True)
        channel.queue_declare("own", durable=True)
        channel.queue_bind("own", "orders", "key")

    declare_on(c, plain, "own", tenant.name)
    begin(plain)
    cluster.network.isolate(c)
    eventually(c.is_ready, False)

    with ThreadPoolExecutor() as pool:
        changes = [
            pool.submit(tenant.channel(c).queue_declare, "minority", durable=True),
            pool.submit(tenant.channel(c).queue_delete, "majority"),
            pool.submit(tenant.channel(c).exchange_delete, "missing"),
        ]
        tenant.channel(a).queue_declare("majority", durable=True)

        late = tenant.channel(c)
        begin(late)
        late.basic_publish("orders", "key", "confirmed", mandatory=True)
        with pytest.raises(NackError) as nacked:
            late.basic_publish("", "majority", "returned, then nacked", mandatory=True)
        assert len(nacked.value.messages) == 1
        with pytest.raises(NackError):
            late.basic_publish("", "majority", "nacked")
        message = {"routing_key": "majority", "properties": {}, "payload": "refused", "payload_encoding": "string"}
        assert c.call("POST", f"exchanges/{tenant.name}/amq.default/publish", message).status_code == 503
        transaction = late.connection.channel()
        transaction.tx_select()
        transaction.basic_publish("", "majority", "routed without a lease")

        for change in changes:
            with closed(541, "majority"):
                change.result()

    eventually(lambda: {queue["name"] for queue in a.get(f"queues/{tenant.name}")}, {"own", "majority"})
    successor = tenant.channel(a)
    successor.queue_declare("private", exclusive=True)
    cluster.heal()
    with closed(320, "exclusive"):
        owner.connection.sleep(PATIENCE)
    with refused(406, "partial tx completion"):
        transaction.tx_commit()
    plain.basic_publish("", "private", "for the successor", mandatory=True)
    assert [count(successor, queue) for queue in ("private", "own", "majority")] == [1, 1, 0]
