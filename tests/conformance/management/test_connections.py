"""/api/connections, /api/channels and /api/consumers"""

import time

import pytest

from mgmt import close_from_broker, eventually, has, names, numbered, path, works


def ignore(*_):
    pass


@pytest.fixture(scope="module")
def scene(make_module_vhost, make_module_user):
    """One connection. Its channel 1 holds two deliveries; its channel 2 has idle consumers."""
    vhost = make_module_vhost()
    user = vhost.grant(make_module_user())
    vhost.queue("q")
    vhost.queue("solo")
    vhost.queue("single", {"x-single-active-consumer": True})
    connection = vhost.connect(user, connection_name="billing")
    busy, idle = connection.channel(1), connection.channel(2)
    busy.confirm_delivery()
    for body in numbered(3):
        busy.basic_publish("", "q", body)
    busy.basic_qos(prefetch_count=2)
    busy.basic_consume("q", ignore, consumer_tag="worker", arguments={"x-priority": 5})
    idle.basic_consume("solo", ignore, consumer_tag="alone", auto_ack=True, exclusive=True)
    for tag in ("first", "standby"):
        idle.basic_consume("single", ignore, consumer_tag=tag)
    return vhost, user


def listed(admin, route, shape):
    """Wait until `route` lists the one thing whose first key is as in `shape`, and it matches."""
    key, value = next(iter(shape.items()))

    def check():
        found = [item for item in admin.get(route) if item.get(key) == value]
        assert len(found) == 1, f"{len(found)} in {route} have {key} = {value}"
        return has(found[0], shape)

    return eventually(check)


def test_connection(admin, scene):
    vhost, user = scene
    shape = {
        "user": user.name,
        "vhost": vhost.name,
        "name": str,
        "node": str,
        "protocol": "AMQP 0-9-1",
        "state": "running",
        "channels": 2,
        "host": str,
        "port": int,
        "peer_host": str,
        "peer_port": int,
        "ssl": bool,
        "auth_mechanism": "PLAIN",
        "channel_max": int,
        "frame_max": int,
        "timeout": int,
        "connected_at": int,
        "recv_oct": int,
        "send_oct": int,
        "client_properties": {"connection_name": "billing", "product": str, "capabilities": {"basic.nack": True}},
    }
    connection = listed(admin, "connections", shape)
    assert abs(connection["connected_at"] / 1000 - time.time()) < 600
    listed(admin, vhost.path("vhosts", "connections"), shape)
    listed(
        admin,
        path("connections", "username", user.name),
        {"user": user.name, "name": connection["name"], "vhost": vhost.name, "node": str},
    )
    admin.shows(path("connections", connection["name"]), shape)


def test_channel(admin, scene):
    vhost, user = scene
    shape = {
        "number": 1,
        "vhost": vhost.name,
        "name": str,
        "user": user.name,
        "node": str,
        "state": str,
        "confirm": True,
        "transactional": False,
        "prefetch_count": 2,
        "consumer_count": 1,
        "messages_unacknowledged": 2,
        "messages_unconfirmed": 0,
        "connection_details": {"name": str, "peer_host": str, "peer_port": int},
    }
    channel = listed(admin, vhost.path("vhosts", "channels"), shape)
    listed(admin, "channels", {"name": channel["name"], "number": 1})
    listed(admin, path("connections", channel["connection_details"]["name"], "channels"), shape)
    listed(admin, vhost.path("vhosts", "channels"), {"number": 2, "confirm": False, "consumer_count": 3})
    admin.shows(path("channels", channel["name"]), shape)


def test_consumers(admin, scene):
    vhost, user = scene
    shape = {
        "queue": {"name": "q", "vhost": vhost.name},
        "consumer_tag": "worker",
        "ack_required": True,
        "exclusive": False,
        "prefetch_count": 2,
        "active": True,
        "arguments": {"x-priority": 5},
        "consumer_timeout": int,
        "channel_details": {
            "name": str,
            "number": 1,
            "connection_name": str,
            "node": str,
            "user": user.name,
            "peer_host": str,
            "peer_port": int,
        },
    }
    listed(admin, "consumers", shape)
    listed(admin, vhost.path("consumers"), shape)
    listed(admin, vhost.path("consumers"), {"consumer_tag": "alone", "ack_required": False, "exclusive": True})
    eventually(lambda: names(admin.get(vhost.path("queues", "q"))["consumer_details"], "consumer_tag") == ["worker"])


def test_single_active_consumer_is_marked(admin, scene):
    for tag, active in (("first", True), ("standby", False)):
        listed(admin, scene[0].path("consumers"), {"consumer_tag": tag, "active": active})


def test_closing_a_connection_gives_the_reason_requeues_and_unlists(admin, vhost, make_vhost):
    vhost.queue("q")
    channel, bystander = vhost.open(), make_vhost().connect()
    channel.basic_publish("", "q", "held")
    channel.basic_consume("q", ignore)
    lists = [vhost.path("vhosts", "connections"), vhost.path("vhosts", "channels"), vhost.path("consumers")]
    eventually(lambda: all(map(admin.get, lists)))
    route = path("connections", admin.get(lists[0])[0]["name"])
    admin.delete(route, headers={"X-Reason": "maintenance window"})
    close = close_from_broker(channel.connection)
    assert close.reply_code == 320
    assert "maintenance window" in close.reply_text
    eventually(lambda: not any(map(admin.get, lists)) and admin.status("GET", route) == 404)
    assert eventually(lambda: vhost.drain("q")) == ["held"]
    assert works(bystander)


def test_closing_all_connections_of_a_user(admin, vhost, make_user):
    user = vhost.grant(make_user())
    doomed, bystander = [vhost.connect(user), vhost.connect(user)], vhost.connect()
    route = path("connections", "username", user.name)
    eventually(lambda: len(admin.get(route)) == 2)
    admin.delete(route)
    assert [close_from_broker(connection).reply_code for connection in doomed] == [320, 320]
    assert works(bystander)
