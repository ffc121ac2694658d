"""/api/exchanges"""

from mgmt import channel_error, exactly, has, path, unique


def test_lifecycle(admin, vhost):
    route = vhost.path("exchanges", "x")
    body = {
        "type": "topic",
        "durable": True,
        "auto_delete": True,
        "internal": True,
        "arguments": exactly({"alternate-exchange": "ae"}),
    }
    assert admin.status("PUT", route, body) == 201
    assert admin.status("PUT", route, body) == 204
    has(admin.get(route), {"name": "x", "vhost": vhost.name, **body})
    vhost.channel.exchange_declare(
        "x", "topic", durable=True, auto_delete=True, internal=True, arguments={"alternate-exchange": "ae"}
    )
    assert admin.status("DELETE", route) == 204
    assert admin.status("DELETE", route) == 404
    with channel_error(404):
        vhost.channel.exchange_declare("x", passive=True)


def test_new_vhost_lists_the_standard_exchanges(admin, vhost):
    listed = {x["name"]: x for x in admin.get(vhost.path("exchanges"))}
    for name, kind in {
        "": "direct",
        "amq.direct": "direct",
        "amq.fanout": "fanout",
        "amq.topic": "topic",
        "amq.headers": "headers",
        "amq.match": "headers",
    }.items():
        has(
            listed[name],
            {
                "vhost": vhost.name,
                "type": kind,
                "durable": True,
                "auto_delete": False,
                "internal": False,
                "arguments": {},
            },
        )
    assert all(name == "" or name.startswith("amq.") for name in listed)
    assert admin.get(vhost.path("exchanges", "amq.default"))["name"] == ""


def test_refusals(admin, vhost):
    vhost.exchange("x", "direct")
    assert admin.status("PUT", vhost.path("exchanges", "x"), {"type": "fanout", "durable": True}) == 400
    assert admin.status("PUT", vhost.path("exchanges", "y"), {"type": "no-such-type"}) == 400
    assert admin.status("PUT", path("exchanges", unique("nowhere"), "x"), {"type": "direct"}) == 404
    assert admin.status("PUT", vhost.path("exchanges", "amq.mine"), {"type": "direct"}) in (400, 401)
    assert admin.status("DELETE", vhost.path("exchanges", "amq.direct")) in (400, 401)
    assert admin.get(vhost.path("exchanges", "x"))["type"] == "direct"
    assert admin.get(vhost.path("exchanges", "amq.direct"))["type"] == "direct"


def test_delete_if_unused(admin, vhost):
    vhost.sink("s")
    assert admin.status("DELETE", vhost.path("exchanges", "s") + "?if-unused=true") == 400
    admin.delete(vhost.path("exchanges", "s"))
    assert [b["source"] for b in admin.get(vhost.path("queues", "s", "bindings"))] == [""]
