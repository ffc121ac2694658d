"""Topic permissions restrict routing keys on one topic exchange."""

import pytest

from mgmt import channel_error, has, path


@pytest.fixture
def user(vhost, make_user):
    vhost.queue("q")
    vhost.bind("amq.topic", "q", "#")
    return vhost.grant(make_user())


def restrict(vhost, user, write=".*", read=".*", exchange="amq.topic"):
    vhost.admin.put(vhost.path("topic-permissions", user.name), {"exchange": exchange, "write": write, "read": read})


def test_lifecycle(admin, vhost, user):
    route = vhost.path("topic-permissions", user.name)
    assert admin.status("GET", route) == 404
    assert admin.status("PUT", route, {"exchange": "amq.topic", "write": "(", "read": ""}) == 400
    restrict(vhost, user, write="^a", read="^b")
    for listing in (
        route,
        "topic-permissions",
        vhost.path("vhosts", "topic-permissions"),
        path("users", user.name, "topic-permissions"),
    ):
        [mine] = [p for p in admin.get(listing) if p["user"] == user.name]
        has(mine, {"vhost": vhost.name, "exchange": "amq.topic", "write": "^a", "read": "^b"})
    admin.delete(route)
    assert admin.status("GET", route) == 404
    vhost.open(user).basic_publish("amq.topic", "z", "free again")
    assert vhost.drain("q") == ["free again"]


def test_write_limits_publishing(vhost, user):
    restrict(vhost, user, write=r"^eu\.")
    channel = vhost.open(user)
    channel.basic_publish("amq.topic", "eu.order", "allowed")
    with channel_error(403):
        channel.basic_publish("amq.topic", "us.order", "refused")
    assert vhost.drain("q") == ["allowed"]


def test_read_limits_binding(vhost, user):
    restrict(vhost, user, read=r"^eu\.")
    channel = vhost.open(user)
    channel.queue_bind("q", "amq.topic", "eu.#")
    with channel_error(403):
        channel.queue_bind("q", "amq.topic", "*.order")


def test_other_exchanges_are_unaffected(vhost, user):
    vhost.exchange("other", "topic")
    vhost.bind("other", "q", "#")
    vhost.bind("amq.direct", "q", "k")
    restrict(vhost, user, write="^never$")
    restrict(vhost, user, write="^never$", exchange="amq.direct")
    channel = vhost.open(user)
    channel.basic_publish("other", "k", "another topic exchange")
    channel.basic_publish("amq.direct", "k", "not a topic exchange")
    assert vhost.depth("q") == 2


def test_username_and_vhost_are_expanded(vhost, user):
    restrict(vhost, user, write=r"^{vhost}\.{username}\.")
    channel = vhost.open(user)
    channel.basic_publish("amq.topic", f"{vhost.name}.{user.name}.x", "own")
    with channel_error(403):
        channel.basic_publish("amq.topic", f"{vhost.name}.someone.x", "foreign")
    assert vhost.drain("q") == ["own"]
