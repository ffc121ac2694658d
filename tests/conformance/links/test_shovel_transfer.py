"""What a shovel moves, where to, and what it changes on the way."""

import time

import pytest

from codec import Field
from mgmt import QUORUM, eventually, has, numbered, path, unique
from sites import NEAR, QUEUES
from wire import texts


def test_queue_to_queue_keeps_order_and_properties(near, far):
    sent = {
        "content_type": "text/plain",
        "delivery_mode": 2,
        "priority": 4,
        "correlation_id": "c",
        "reply_to": "r",
        "timestamp": 7,
        "expiration": "600000",
        "message_id": "m",
        "headers": {"n": Field("s", 1), "a": Field("A", [Field("S", "v")])},
    }
    near.queue("in", *numbered(50))
    far.queue("out", arguments=QUORUM)  # used as it is, whatever its arguments
    near.shovel(near, far, QUEUES)
    near.ch.put("in", "x" * 300_000, **sent)
    *backlog, live = far.receive("out", 51)
    assert texts(backlog) == numbered(50)
    assert live.text == "x" * 300_000
    assert live.properties == sent


def test_missing_queues_are_declared_durable_with_the_given_arguments(near, far):
    near.shovel(far, near, {**QUEUES, "src-queue-args": {"x-max-length": 9}, "dest-queue-args": QUORUM})
    near.shovel_runs()
    has(far.api.get(far.path("queues", "in")), {"durable": True, "arguments": {"x-max-length": 9}})
    has(near.api.get(near.path("queues", "out")), {"durable": True, "type": "quorum"})
    far.ch.put("in", "m")
    assert near.ch.take("out").text == "m"


def test_exchange_to_exchange_keeps_the_key_and_leaves_no_queue(near, far):
    far.exchange("from")
    near.sink("to")
    near.shovel(far, near, {"src-exchange": "from", "src-exchange-key": "a.*", "dest-exchange": "to"})
    near.shovel_runs()
    assert [far.routes("from", key, key) for key in ("b.1", "a.1")] == [False, True]
    message = near.ch.take("out")
    assert (message.exchange, message.routing_key, message.text) == ("to", "a.1", "a.1")
    near.api.delete(near.path("parameters/shovel", "s"))
    eventually(lambda: far.api.get(far.path("queues")) == [])


@pytest.mark.parametrize(
    "destination, route",
    [
        ({}, ("x", "old")),
        ({"dest-exchange": "y", "dest-exchange-key": "new"}, ("y", "new")),
    ],
    ids=["as published", "replaced"],
)
def test_exchange_and_key_at_the_destination(near, far, destination, route):
    near.sink("x", queue="in")
    far.sink("x")
    far.sink("y")
    near.ch.publish("x", "old", "m")
    near.shovel(near, far, {"src-queue": "in", **destination})
    message = far.ch.take("out")
    assert (message.exchange, message.routing_key) == route


@pytest.mark.parametrize("mode", ["on-confirm", "on-publish", "no-ack"])
def test_ack_mode(near, far, mode):
    far.queue("in", *numbered(30))
    near.shovel(far, near, {**QUEUES, "dest-queue": near.queue("out"), "ack-mode": mode, "src-prefetch-count": 4})
    assert texts(near.receive("out", 30)) == numbered(30)
    far.api.shows(far.path("queues", "in"), {"messages": 0, "consumers": 1})
    [consumer] = eventually(lambda: far.api.get(far.path("consumers")))
    has(consumer, {"ack_required": False} if mode == "no-ack" else {"ack_required": True, "prefetch_count": 4})


@pytest.mark.parametrize("prefix", ["dest-", ""], ids=["new keys", "old keys"])
def test_added_headers_and_properties(near, far, prefix):
    near.ch.put(near.queue("in"), "m", headers={"own": 1}, app_id="old", type="kept")
    far.queue("out")
    near.shovel(
        near,
        far,
        {
            **QUEUES,
            prefix + "add-forward-headers": True,
            prefix + "add-timestamp-header": True,
            prefix + "publish-properties": {"delivery_mode": 2, "app_id": "new"},
        },
    )
    message = far.ch.take("out")
    has(message.properties, {"delivery_mode": 2, "app_id": "new", "type": "kept"})
    has(message.headers, {"own": 1, "x-shovelled-timestamp": pytest.approx(time.time(), abs=30)})
    [hop] = message.headers["x-shovelled"]
    has(
        hop,
        {
            "shovel-name": "s",
            "shovel-vhost": near.name,
            "shovel-type": "dynamic",
            **QUEUES,
            "shovelled-by": NEAR.get("cluster-name")["name"],
            "src-uri": near.bare_uri,
            "dest-uri": far.bare_uri,
        },
    )


@pytest.mark.parametrize("prefix", ["src-", ""], ids=["new keys", "old keys"])
def test_delete_after_a_count(near, far, prefix):
    near.queue("in", *numbered(10))
    near.shovel(near, far, {**QUEUES, prefix + "delete-after": 4, prefix + "prefetch-count": 3})
    near.shovel_ends()
    assert far.ch.drain("out") == numbered(4)
    eventually(lambda: near.ch.depth("in") == 6)
    assert near.ch.drain("in") == numbered(10)[4:]


@pytest.mark.parametrize("count", [25, 0])
def test_move_messages_as_the_console_does(near, count):
    near.queue("in", *numbered(count))
    near.queue("out")
    name = "Move from in"
    NEAR.put(
        near.path("parameters/shovel", name),
        {
            "component": "shovel",
            "vhost": near.name,
            "name": name,
            "value": {
                **QUEUES,
                "src-uri": near.local_uri,
                "src-protocol": "amqp091",
                "src-prefetch-count": 1000,
                "src-delete-after": "queue-length",
                "src-consumer-args": {},
                "dest-uri": near.local_uri,
                "dest-protocol": "amqp091",
                "dest-add-forward-headers": False,
                "ack-mode": "on-confirm",
            },
        },
    )
    near.shovel_ends()
    assert (near.ch.drain("in"), near.ch.drain("out")) == ([], numbered(count))


def test_bare_uri_is_the_default_vhost_of_this_broker(far):
    broker, route = NEAR.broker("/"), path("parameters", "shovel", "/", unique("shovel"))
    ch = broker.channel(confirm=True)
    try:
        queue = ch.queue(durable=True)
        ch.put(queue, "m")
        NEAR.put(
            route,
            {"value": {"src-uri": "amqp://", "src-queue": queue, "dest-uri": far.uri, "dest-queue": far.queue("out")}},
        )
        assert far.ch.take("out").text == "m"
    finally:
        NEAR.call("DELETE", route)
        broker.clean_up()
