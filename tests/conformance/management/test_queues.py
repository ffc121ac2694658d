"""/api/queues"""

import pytest

from mgmt import channel_error, eventually, has, names, numbered, path, unique


@pytest.mark.parametrize("queue_type", ["classic", "quorum"])
def test_lifecycle(admin, vhost, queue_type):
    route = vhost.path("queues", "q")
    body = {"durable": True, "auto_delete": False, "arguments": {"x-queue-type": queue_type, "x-max-length": 10}}
    assert admin.status("PUT", route, body) == 201
    assert admin.status("PUT", route, body) == 204
    # These are there at once: strict clients fail on a queue that lacks one.
    shape = {"name": "q", "vhost": vhost.name, "type": queue_type, "exclusive": False, "node": str, **body}
    has(admin.get(route), shape)
    for listing in (vhost.path("queues"), "queues"):
        [listed] = [q for q in admin.get(listing) if q["vhost"] == vhost.name]
        has(listed, shape)
    vhost.channel.queue_declare("q", durable=True, arguments=body["arguments"])
    assert admin.status("DELETE", route) == 204
    assert admin.status("DELETE", route) == 404
    with channel_error(404):
        vhost.depth("q")


def test_queue_declared_over_amqp_is_listed_while_it_lives(admin, vhost):
    arguments = {"x-message-ttl": 2**31, "note": "é", "flag": True, "list": [1, "a"], "table": {"k": "v"}}
    channel = vhost.open()
    name = channel.queue_declare("", exclusive=True, auto_delete=True, arguments=arguments).method.queue
    has(
        admin.get(vhost.path("queues", name)),
        {"exclusive": True, "auto_delete": True, "durable": False, "arguments": arguments},
    )
    channel.connection.close()
    eventually(lambda: admin.get(vhost.path("queues")) == [])


def test_refusals(admin, vhost):
    vhost.queue("q", {"x-max-length": 1})
    for name, arguments in [
        ("q", {"x-max-length": 2}),
        ("new", {"x-message-ttl": -1}),
        ("new", {"x-queue-type": "odd"}),
    ]:
        assert admin.status("PUT", vhost.path("queues", name), {"durable": True, "arguments": arguments}) == 400
    assert admin.status("PUT", vhost.path("queues", "amq.mine"), {"durable": True}) in (400, 401)
    assert admin.status("PUT", path("queues", unique("nowhere"), "q"), {"durable": True}) == 404
    assert names(admin.get(vhost.path("queues"))) == ["q"]


def test_conditional_delete(admin, vhost):
    for name in ("full", "used"):
        vhost.queue(name)
    vhost.send("full", "m")
    vhost.channel.basic_consume("used", lambda *_: None)
    assert admin.status("DELETE", vhost.path("queues", "full") + "?if-empty=true") == 400
    assert admin.status("DELETE", vhost.path("queues", "used") + "?if-unused=true") == 400
    assert admin.status("DELETE", vhost.path("queues", "full") + "?if-unused=true") == 204
    assert admin.status("DELETE", vhost.path("queues", "used") + "?if-empty=true") == 204


def test_delete_cancels_consumers(admin, vhost):
    vhost.queue("q")
    channel, cancelled = vhost.open(), []
    channel.add_on_cancel_callback(lambda frame: cancelled.append(frame.method.consumer_tag))
    channel.basic_consume("q", lambda *_: None, consumer_tag="worker")
    admin.delete(vhost.path("queues", "q"))
    assert eventually(lambda: channel.connection.process_data_events() or cancelled) == ["worker"]


def test_purge_spares_unacknowledged_messages(admin, vhost):
    vhost.queue("q")
    vhost.send("q", *numbered(3))
    held = vhost.channel.basic_get("q")[0]
    assert admin.status("DELETE", vhost.path("queues", "q", "contents")) == 204
    assert vhost.depth("q") == 0
    vhost.channel.basic_reject(held.delivery_tag, requeue=True)
    assert eventually(lambda: vhost.drain("q")) == ["0"]
    assert admin.status("DELETE", vhost.path("queues", "missing", "contents")) == 404
