"""Sharding on one node: an exchange under a shards-per-node policy gets its own queues."""

import pytest

from mgmt import channel_error, eventually, names, numbered


def shard(vhost, count):
    vhost.policy("sharding", "^images$", {"shards-per-node": count, "routing-key": "1234"}, apply_to="exchanges")


def await_shards(vhost, count):
    node = vhost.admin.get("overview")["node"]
    expected = [f"sharding: images - {node} - {n}" for n in range(count)]
    bindings = vhost.path("exchanges", "images", "bindings", "source")
    eventually(lambda: names(vhost.admin.get(bindings), "destination") == expected)
    assert names(vhost.admin.get(vhost.path("queues"))) == expected
    return expected


@pytest.fixture
def shards(vhost):
    vhost.exchange("images", "x-modulus-hash")
    shard(vhost, 3)
    return await_shards(vhost, 3)


def send_keys(vhost, keys):
    for key in keys:
        vhost.send(key, key, exchange="images")


def test_modulus_hash_alone_picks_one_queue_whatever_its_binding_key(vhost):
    vhost.exchange("images", "x-modulus-hash")
    for name in "ab":
        vhost.queue(name)
        vhost.bind("images", name, "ignored")
    send_keys(vhost, numbered(40))
    a, b = vhost.drain("a"), vhost.drain("b")
    assert a and b and sorted(a + b) == sorted(numbered(40))


def test_exchange_declared_after_the_policy_is_sharded(admin, vhost):
    shard(vhost, 2)
    vhost.channel.exchange_declare("images", "x-modulus-hash", durable=True)
    await_shards(vhost, 2)
    assert [q["durable"] for q in admin.get(vhost.path("queues"))] == [True, True]
    assert names(admin.get(vhost.path("exchanges", "images", "bindings", "source")), "routing_key") == ["1234"] * 2


def test_each_key_keeps_to_one_shard(vhost, shards):
    send_keys(vhost, numbered(60) * 2)
    held = [vhost.drain(name) for name in shards]
    assert all(held) and sum(map(len, held)) == 120
    assert sum(len(set(keys)) for keys in held) == 60


def test_consumers_of_the_pseudo_queue_spread_over_the_shards(vhost, shards):
    channel, received = vhost.open(), []
    for _ in shards:
        channel.basic_consume("images", lambda _c, _m, _p, body: received.append(body.decode()), auto_ack=True)
    assert [vhost.channel.queue_declare(name, passive=True).method.consumer_count for name in shards] == [1, 1, 1]
    send_keys(vhost, numbered(30))
    eventually(lambda: channel.connection.process_data_events() or len(received) >= 30)
    assert sorted(received) == sorted(numbered(30))


def test_pseudo_queue_can_be_declared_but_not_changed(admin, vhost, shards):
    # declare-ok would name a shard, and pika waits for the name it asked for, so declare with no-wait.
    channel = vhost.channel
    channel._impl.queue_declare("images", durable=True)
    assert channel.basic_get("images") == (None, None, None)
    for operation in (
        lambda c: c.queue_delete("images"),
        lambda c: c.queue_purge("images"),
        lambda c: c.queue_bind("images", "amq.direct"),
    ):
        with channel_error(406):
            operation(vhost.channel)
    assert names(admin.get(vhost.path("queues"))) == shards


def test_growing_then_removing_the_policy_loses_no_messages(admin, vhost, shards):
    send_keys(vhost, numbered(10))
    shard(vhost, 5)
    grown = await_shards(vhost, 5)
    admin.delete(vhost.path("policies", "sharding"))
    eventually(lambda: admin.get(vhost.path("exchanges", "images", "bindings", "source")) == [])
    assert sum(map(vhost.depth, grown)) == 10


def test_shard_count_must_be_a_whole_number(admin, vhost):
    for count in (-1, "two"):
        body = {"pattern": "^images$", "definition": {"shards-per-node": count}}
        assert admin.status("PUT", vhost.path("policies", "sharding"), body) == 400
