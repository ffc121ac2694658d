"""/api/vhosts, and vhosts as AMQP clients see them."""

from mgmt import ADMIN, channel_error, close_from_broker, connection_refused, has, names, path, works


def test_lifecycle(admin, make_vhost):
    vhost = make_vhost(create=False)
    route = vhost.path("vhosts")
    assert admin.status("GET", route) == 404
    assert admin.status("PUT", route) == 201  # no body, no content type
    assert admin.status("PUT", route, {}) == 204
    has(admin.get(route), {"name": vhost.name, "tracing": False})
    assert vhost.name in names(admin.get("vhosts"))
    assert admin.status("DELETE", route) == 204
    assert admin.status("DELETE", route) == 404


def test_creator_is_granted_everything(admin, make_vhost):
    vhost = make_vhost(create=False)
    admin.put(vhost.path("vhosts"))
    [granted] = admin.get(vhost.path("vhosts", "permissions"))
    has(granted, {"user": ADMIN[0], "configure": ".*", "write": ".*", "read": ".*"})


def test_description_and_tags_change_without_losing_contents(admin, make_vhost):
    vhost = make_vhost(description="first", tags="eu,prod")
    has(admin.get(vhost.path("vhosts")), {"description": "first", "tags": ["eu", "prod"]})
    vhost.queue("q")
    admin.put(vhost.path("vhosts"), {"description": "second", "tags": ["qa"]})
    has(admin.get(vhost.path("vhosts")), {"description": "second", "tags": ["qa"]})
    assert names(admin.get(vhost.path("queues"))) == ["q"]


def test_default_queue_type(admin, make_vhost):
    vhost = make_vhost(default_queue_type="quorum")
    assert admin.get(vhost.path("vhosts"))["default_queue_type"] == "quorum"
    vhost.channel.queue_declare("plain", durable=True)
    vhost.channel.queue_declare("explicit", durable=True, arguments={"x-queue-type": "classic"})
    assert {q["name"]: q["type"] for q in admin.get(vhost.path("queues"))} == {"plain": "quorum", "explicit": "classic"}


def test_vhosts_share_nothing(make_vhost):
    one, two = make_vhost(), make_vhost()
    for vhost in (one, two):
        vhost.queue("q")
        vhost.bind("amq.fanout", "q")
    one.queue("only-here")
    two.policy("tiny", ".*", {"max-length": 1})
    one.send("", "a", exchange="amq.fanout")
    one.send("q", "b")
    assert (one.drain("q"), two.drain("q")) == (["a", "b"], [])
    with channel_error(404):
        two.depth("only-here")


def test_unknown_or_forbidden_vhost_is_530(vhost, make_vhost, make_user):
    with connection_refused(530):
        make_vhost(create=False).connect()
    with connection_refused(530):
        vhost.connect(make_user("administrator"))


def test_deleting_a_vhost_closes_its_connections(admin, vhost, make_vhost):
    doomed, bystander = vhost.connect(), make_vhost().connect()
    assert works(doomed)
    admin.delete(vhost.path("vhosts"))
    assert close_from_broker(doomed).reply_code == 320
    assert works(bystander)


def test_recreated_vhost_is_empty(admin, vhost, make_vhost, make_user):
    user = vhost.grant(make_user())
    vhost.sink("s")
    vhost.send("s", "old", delivery_mode=2)
    vhost.policy("p", ".*", {"max-length": 5})
    admin.put(vhost.path("vhost-limits", "max-queues"), {"value": 5})
    vhost.disconnect()
    admin.delete(vhost.path("vhosts"))
    again = make_vhost(vhost.name)
    for collection in ("queues", "bindings", "policies", "vhost-limits"):
        assert admin.get(again.path(collection)) == [], collection
    assert admin.status("GET", again.path("exchanges", "s")) == 404
    assert admin.get(path("users", user.name, "permissions")) == []
    again.queue("s")
    assert again.depth("s") == 0
