import time

import pytest

from events import EXCHANGE
from harness import Broker, channel_error
from mgmt import has, path
from sites import NEAR
from wire import ConnectionClosed


@pytest.fixture
def client(near):
    """Connects as the site's own user, whom the events must name."""
    client = Broker(near.uri)
    yield client
    client.clean_up()


def test_exchange_is_an_internal_topic_exchange_of_the_default_vhost(events, near):
    has(NEAR.get(path("exchanges", "/", EXCHANGE)), {"type": "topic", "durable": True, "internal": True})
    assert not near.broker.has_exchange(EXCHANGE)
    with channel_error(403, "basic.publish"):
        events.ch.publish(EXCHANGE, "queue.created")
        events.ch.sync()


def test_queue_created_and_deleted(events, near, client):
    ch, who = client.channel(), {"vhost": near.name, "user_who_performed_action": near.user}
    ch.queue(name="q", durable=True)
    created = events.expect("queue.created", name="q", durable=True, auto_delete=False, **who)
    assert (created.exchange, created.body) == (EXCHANGE, b"")
    assert created.properties["timestamp"] == pytest.approx(time.time(), abs=30)
    assert created.headers["timestamp_in_ms"] // 1000 == created.properties["timestamp"]
    ch.call("queue.delete", queue="q")
    events.expect("queue.deleted", name="q", **who)


def test_exchanges_and_bindings(events, near):
    binding = {
        "vhost": near.name,
        "source_name": "x",
        "destination_name": "out",
        "destination_kind": "queue",
        "routing_key": "k",
    }
    near.sink("x", "k")
    events.expect("exchange.created", vhost=near.name, name="x", type="topic")
    events.expect("binding.created", **binding)
    near.ch.unbind("out", "x", "k")
    events.expect("binding.deleted", **binding)
    near.ch.call("exchange.delete", exchange="x")
    events.expect("exchange.deleted", vhost=near.name, name="x")


def test_connections_channels_and_consumers(events, near, client):
    ch = client.channel()
    name = events.expect("connection.created", vhost=near.name, user=near.user).headers["name"]
    assert near.connections() == {name}
    events.expect("channel.created", vhost=near.name, user=near.user, number=1)
    ch.consume(near.queue("q"), "tag")
    events.expect("consumer.created", vhost=near.name, queue="q", consumer_tag="tag", ack_required=True)
    ch.cancel("tag")
    events.expect("consumer.deleted", vhost=near.name, queue="q", consumer_tag="tag")
    client.clean_up()
    events.expect("channel.closed", user_who_performed_action=near.user)
    events.expect("connection.closed", name=name)


def test_logins(events, near, client):
    client.connect()
    events.expect("user.authentication.success", name=near.user)
    with pytest.raises(ConnectionClosed):
        client.connect(response=f"\0{near.user}\0wrong-secret")
    assert "wrong-secret" not in str(events.expect("user.authentication.failure", name=near.user).headers)


def test_administration(events, near):
    by = {"user_who_performed_action": NEAR.user}
    events.expect("vhost.created", name=near.name, **by)
    assert near.password not in str(events.expect("user.created", name=near.user, **by).headers)
    events.expect("permission.created", vhost=near.name, user=near.user, read=".*", **by)
    near.policy("^q$", {"max-length": 1})
    events.expect("policy.set", vhost=near.name, name="p", pattern="^q$", **by)
    for route, key, headers in [
        (near.path("policies", "p"), "policy.cleared", {"vhost": near.name, "name": "p"}),
        (near.path("permissions", near.user), "permission.deleted", {"vhost": near.name, "user": near.user}),
        (path("users", near.user), "user.deleted", {"name": near.user}),
        (near.path("vhosts"), "vhost.deleted", {"name": near.name}),
    ]:
        NEAR.delete(route)
        events.expect(key, **headers, **by)
