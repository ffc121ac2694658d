"""/api/permissions, how its patterns match, and what changing them does."""

import pytest

from mgmt import channel_error, connection_refused, has, path, unique

PATTERNS = {"configure": "^c", "write": "^w", "read": "^r"}


def test_lifecycle(admin, vhost, make_user):
    user = make_user()
    route, stored = vhost.path("permissions", user.name), {"user": user.name, "vhost": vhost.name, **PATTERNS}
    assert admin.status("GET", route) == 404
    assert admin.status("PUT", route, {**PATTERNS, "read": ""}) == 201
    assert admin.status("PUT", route, PATTERNS) == 204
    has(admin.get(route), stored)
    for listing in ("permissions", vhost.path("vhosts", "permissions"), path("users", user.name, "permissions")):
        [mine] = [p for p in admin.get(listing) if p["user"] == user.name]
        has(mine, stored)
    assert admin.status("DELETE", route) == 204
    assert admin.status("GET", route) == 404


def test_invalid_grant_is_400(admin, vhost, make_user):
    user = make_user()
    route = vhost.path("permissions", user.name)
    assert admin.status("PUT", route, {**PATTERNS, "write": "("}) == 400
    assert admin.status("PUT", route, {"configure": ".*"}) == 400
    assert admin.status("PUT", vhost.path("permissions", unique("nobody")), PATTERNS) == 400
    assert admin.status("PUT", path("permissions", unique("nowhere"), user.name), PATTERNS) == 400
    assert admin.get(path("users", user.name, "permissions")) == []


@pytest.mark.parametrize(
    "pattern, allowed, refused",
    [
        ("orders", "eu.orders.new", "eu.Orders.new"),
        (r"^(app\..*|logs)$", "logs", "logs2"),
        (r"^(?!admin\.).*", "app.admin.q", "admin.q"),
    ],
    ids=["unanchored", "anchored", "lookahead"],
)
def test_pattern(vhost, make_user, pattern, allowed, refused):
    channel = vhost.open(vhost.grant(make_user(), configure=pattern))
    assert channel.queue_declare(allowed, durable=True).method.queue == allowed
    with channel_error(403):
        channel.queue_declare(refused, durable=True)


def test_server_named_queue_is_checked_by_its_generated_name(vhost, make_user):
    allowed = vhost.open(vhost.grant(make_user(), configure=r"^amq\.gen"))
    assert allowed.queue_declare("", exclusive=True).method.queue.startswith("amq.gen")
    with channel_error(403):
        vhost.open(vhost.grant(make_user(), configure="^app")).queue_declare("", exclusive=True)


def test_narrowed_permission_reaches_an_open_connection(vhost, make_user):
    vhost.queue("q")
    user = vhost.grant(make_user())
    channel = vhost.open(user)
    channel.basic_publish("", "q", "before")
    vhost.grant(user, write="")
    # A channel may remember a check that passed, so only a new one must notice.
    fresh = channel.connection.channel()
    fresh.confirm_delivery()
    with channel_error(403):
        fresh.basic_publish("", "q", "after")
    assert vhost.drain("q") == ["before"]


def test_revoked_user_can_neither_connect_nor_carry_on(admin, vhost, make_user):
    vhost.queue("q")
    user = vhost.grant(make_user())
    channel = vhost.open(user)
    admin.delete(vhost.path("permissions", user.name))
    with connection_refused(530):
        vhost.connect(user)
    with channel_error(403):
        channel.basic_get("q")


def test_http_operations_obey_the_patterns_even_for_an_administrator(admin, vhost, make_user):
    vhost.sink("theirs")
    vhost.send("theirs", "kept")
    api = vhost.grant(make_user("administrator"), "^mine", "^mine", "^mine").api
    assert api.status("PUT", vhost.path("queues", "mine"), {"durable": True}) == 201
    message = {"properties": {}, "routing_key": "", "payload": "x", "payload_encoding": "string"}
    for request in [
        ("PUT", vhost.path("queues", "new"), {"durable": True}),
        ("PUT", vhost.path("exchanges", "new"), {"type": "direct"}),
        ("DELETE", vhost.path("queues", "theirs")),
        ("DELETE", vhost.path("queues", "theirs", "contents")),
        ("DELETE", vhost.path("exchanges", "theirs")),
        ("POST", vhost.path("bindings", "e", "theirs", "q", "mine"), {}),
        (
            "POST",
            vhost.path("queues", "theirs", "get"),
            {"count": 1, "ackmode": "ack_requeue_false", "encoding": "auto"},
        ),
    ]:
        assert api.status(*request) == 401, request
    assert api.status("POST", vhost.path("exchanges", "theirs", "publish"), message) in (400, 401)
    assert vhost.drain("theirs") == ["kept"]
