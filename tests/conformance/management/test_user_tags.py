"""What each user tag may see and do. The API refuses with 401, never 403."""

import pytest

from mgmt import close_from_broker, eventually, names, path, works

POLICY = {"pattern": "^q$", "definition": {"max-length": 1}, "apply-to": "queues"}
EVERYTHING = {
    "overview",
    "declare",
    "read policies",
    "set policy",
    "nodes",
    "users",
    "permissions",
    "definitions",
    "create user",
    "create vhost",
    "grant",
    "operator policy",
    "limit",
}
MAY = {
    "": set(),
    "custom-tag": set(),
    "management": {"overview", "declare", "read policies"},
    "policymaker": {"overview", "declare", "read policies", "set policy"},
    "monitoring": {"overview", "declare", "read policies", "nodes"},
    "policymaker,monitoring": {"overview", "declare", "read policies", "set policy", "nodes"},
    "administrator": EVERYTHING,
}


@pytest.mark.parametrize("tags", MAY, ids=lambda tags: tags or "none")
def test_what_a_tag_allows(vhost, make_user, make_vhost, tags):
    user = vhost.grant(make_user(tags))
    attempts = {
        "overview": ("GET", "overview"),
        "declare": ("PUT", vhost.path("queues", "q"), {"durable": True}),
        "read policies": ("GET", vhost.path("policies")),
        "set policy": ("PUT", vhost.path("policies", "p"), POLICY),
        "nodes": ("GET", "nodes"),
        "users": ("GET", "users"),
        "permissions": ("GET", "permissions"),
        "definitions": ("GET", "definitions"),
        "create user": ("PUT", path("users", make_user(create=False).name), {"password": "x", "tags": ""}),
        "create vhost": ("PUT", make_vhost(create=False).path("vhosts"), {}),
        "grant": ("PUT", vhost.path("permissions", user.name), {"configure": ".*", "write": ".*", "read": ".*"}),
        "operator policy": ("PUT", vhost.path("operator-policies", "p"), POLICY),
        "limit": ("PUT", vhost.path("vhost-limits", "max-queues"), {"value": 9}),
    }
    statuses = {what: user.api.status(*request) for what, request in attempts.items()}
    assert {what for what, status in statuses.items() if status in (200, 201, 204)} == MAY[tags]
    assert {what for what, status in statuses.items() if status == 401} == EVERYTHING - MAY[tags]


def test_management_sees_only_its_vhosts(make_vhost, make_user):
    mine, other = make_vhost(), make_vhost()
    user = mine.grant(make_user("management"))
    for vhost in (mine, other):
        vhost.sink("s")
    assert names(user.api.get("vhosts")) == [mine.name]
    for collection in ("queues", "exchanges", "bindings"):
        assert set(names(user.api.get(collection), "vhost")) == {mine.name}
    assert user.api.status("GET", other.path("queues")) == 401
    assert user.api.status("GET", other.path("queues", "s")) == 401
    assert user.api.status("DELETE", other.path("queues", "s")) == 401


def test_monitoring_lists_every_vhost_but_cannot_touch_them(vhost, make_user):
    user = make_user("monitoring")
    vhost.queue("q")
    vhost.send("q", "kept")
    assert vhost.name in names(user.api.get("vhosts"))
    assert user.api.status("DELETE", vhost.path("queues", "q", "contents")) == 401
    assert (
        user.api.status(
            "POST", vhost.path("queues", "q", "get"), {"count": 1, "ackmode": "ack_requeue_false", "encoding": "auto"}
        )
        == 401
    )
    assert vhost.drain("q") == ["kept"]


def test_policymaker_is_confined_to_its_vhosts(admin, vhost, make_user):
    assert make_user("policymaker").api.status("PUT", vhost.path("policies", "p"), POLICY) == 401
    assert admin.get(vhost.path("policies")) == []


def test_who_sees_and_closes_whose_connections(vhost, make_user):
    owner, watcher = vhost.grant(make_user("management")), vhost.grant(make_user("monitoring"))
    other = vhost.grant(make_user())
    own, foreign = vhost.connect(owner), vhost.connect(other)

    def both():
        routes = {
            c.get("user"): path("connections", c["name"])
            for c in watcher.api.get("connections")
            if c.get("vhost") == vhost.name
        }
        return set(routes) == {owner.name, other.name} and routes

    routes = eventually(both)
    assert names(owner.api.get("connections"), "user") == [owner.name]
    assert owner.api.status("GET", routes[other.name]) == 401
    assert owner.api.status("DELETE", routes[other.name]) == 401
    assert watcher.api.status("DELETE", routes[other.name]) == 401
    assert works(foreign)
    owner.api.delete(routes[owner.name])
    assert close_from_broker(own).reply_code == 320


def test_removing_a_tag_takes_effect_at_once(admin, make_user):
    user = make_user("administrator")
    assert user.api.status("GET", "users") == 200
    admin.put(path("users", user.name), {"password": user.password, "tags": "management"})
    assert user.api.status("GET", "users") == 401
    assert user.api.status("GET", "overview") == 200
