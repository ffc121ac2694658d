"""Which queue a key lands in is the broker's choice; these are the properties of that choice."""

from collections import Counter

import pytest

from harness import channel_error

KEYS = [f"key-{i}" for i in range(200)]
TYPES = ["x-consistent-hash", "x-modulus-hash"]


def placement(ch, exchange, queues, carry=lambda key: {"key": key}):
    """Publishes every key and returns {key: queue}, checking that each arrives exactly once."""
    for key in KEYS:
        ch.publish(exchange, body=key, wait=False, **carry(key))
    assert all(ch.all_confirms())
    found = [(key, queue) for queue in queues for key in ch.drain(queue)]
    assert sorted(key for key, _ in found) == sorted(KEYS)
    return dict(found)


@pytest.mark.parametrize("type", TYPES)
def test_keys_are_spread_and_stay_put_until_a_queue_leaves(ch, type):
    exchange = ch.exchange(type)
    queues = [ch.bind(ch.queue(), exchange, "20") for _ in range(3)]
    first = placement(ch, exchange, queues)
    assert min(Counter(first.values())[queue] for queue in queues) >= 15
    assert placement(ch, exchange, queues) == first
    ch.call("queue.delete", queue=queues.pop(0))
    assert set(placement(ch, exchange, queues).values()) == set(queues)


@pytest.mark.parametrize("type", TYPES)
def test_nothing_bound_means_unroutable(ch, type):
    ch.publish(ch.exchange(type), "key", mandatory=True)
    assert ch.expect("basic.return").reply_code == 312


def test_consistent_hash_binding_key_is_a_weight(ch):
    exchange = ch.exchange("x-consistent-hash")
    queues = light, heavy = [ch.bind(ch.queue(), exchange, weight) for weight in ("10", "60")]
    shares = Counter(placement(ch, exchange, queues).values())
    assert shares[heavy] > 2 * shares[light] > 0
    with channel_error(406, "queue.bind"):
        ch.bind(ch.queue(), exchange, "not a number")


def test_consistent_hash_moves_keys_only_to_a_new_queue(ch):
    exchange = ch.exchange("x-consistent-hash")
    queues = [ch.bind(ch.queue(), exchange, "20") for _ in range(3)]
    before = placement(ch, exchange, queues)
    new = ch.bind(ch.queue(), exchange, "20")
    after = placement(ch, exchange, [*queues, new])
    assert {after[key] for key in KEYS if after[key] != before[key]} == {new}


@pytest.mark.parametrize(
    "arguments, carry",
    [
        ({"hash-header": "shard"}, lambda key: {"headers": {"shard": key}}),
        ({"hash-property": "message_id"}, lambda key: {"message_id": key}),
    ],
    ids=["header", "property"],
)
def test_consistent_hash_on_something_other_than_the_routing_key(ch, arguments, carry):
    exchange = ch.exchange("x-consistent-hash", arguments)
    queues = [ch.bind(ch.queue(), exchange, "20") for _ in range(2)]
    first = placement(ch, exchange, queues, lambda key: {"key": "one", **carry(key)})
    assert set(first.values()) == set(queues)
    assert placement(ch, exchange, queues, lambda key: {"key": "other", **carry(key)}) == first
