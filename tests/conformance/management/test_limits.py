"""/api/vhost-limits and /api/user-limits"""

import time

import pika
import pytest

from mgmt import channel_error, connection_refused, eventually, exactly, has, path, works


def admitted(vhost, user=None):
    try:
        return vhost.connect(user)
    except pika.exceptions.AMQPConnectionError:
        return None


@pytest.mark.parametrize("owner, second", [("vhost", "max-queues"), ("user", "max-channels")])
def test_lifecycle(admin, vhost, make_user, owner, second):
    name = vhost.name if owner == "vhost" else make_user().name
    route = path(f"{owner}-limits", name)
    assert admin.get(route) == []
    admin.put(f"{route}/max-connections", {"value": 3})
    admin.put(f"{route}/{second}", {"value": 7})
    assert admin.status("PUT", f"{route}/max-nonsense", {"value": 1}) == 400
    assert admin.status("PUT", f"{route}/{second}", {"value": "many"}) == 400
    for listing in (route, f"{owner}-limits"):
        [limits] = [entry for entry in admin.get(listing) if entry[owner] == name]
        has(limits, {"value": exactly({"max-connections": 3, second: 7})})
    admin.delete(f"{route}/max-connections")
    assert admin.get(route)[0]["value"] == {second: 7}


def test_vhost_max_connections(admin, vhost, make_user):
    admin.put(vhost.path("vhost-limits", "max-connections"), {"value": 1})
    user = vhost.grant(make_user())
    first = vhost.connect(user)
    eventually(lambda: admin.get(path("connections", "username", user.name)))
    with connection_refused(530):
        vhost.connect()
    first.close()
    assert works(eventually(lambda: admitted(vhost)))


def test_zero_connections_shuts_a_vhost_and_negative_is_unlimited(admin, vhost):
    before = vhost.connect()
    admin.put(vhost.path("vhost-limits", "max-connections"), {"value": 0})
    with connection_refused(530):
        vhost.connect()
    assert works(before)
    admin.put(vhost.path("vhost-limits", "max-connections"), {"value": -1})
    assert works(vhost.connect())


def test_vhost_max_queues(admin, vhost):
    admin.put(vhost.path("vhost-limits", "max-queues"), {"value": 1})
    vhost.channel.queue_declare("first", durable=True)
    vhost.channel.queue_declare("first", durable=True)
    with channel_error(406):
        vhost.channel.queue_declare("second", durable=True)
    assert admin.status("PUT", vhost.path("queues", "second"), {"durable": True}) == 400
    vhost.channel.queue_delete("first")
    assert vhost.channel.queue_declare("second", durable=True).method.queue == "second"


def test_user_max_connections_counts_across_vhosts(admin, make_vhost, make_user):
    one, two, user = make_vhost(), make_vhost(), make_user()
    admin.put(path("user-limits", user.name, "max-connections"), {"value": 1})
    first = one.connect(one.grant(user))
    eventually(lambda: admin.get(path("connections", "username", user.name)))
    with connection_refused(530):
        two.connect(two.grant(user))
    assert works(two.connect())
    first.close()
    assert works(eventually(lambda: admitted(two, user)))


def test_user_max_channels(admin, vhost, make_user):
    user = vhost.grant(make_user())
    admin.put(path("user-limits", user.name, "max-channels"), {"value": 2})
    connection = vhost.connect(user)
    connection.channel()
    connection.channel()
    time.sleep(0.5)  # channels may be counted in the background
    with pytest.raises(pika.exceptions.ConnectionClosedByBroker) as caught:
        connection.channel()
    assert caught.value.reply_code == 530
