"""Conventions of the whole API: names in paths, content types and error bodies."""

import pytest

from mgmt import has, names, path, unique


@pytest.mark.parametrize(
    "name", ["a/b/", "100%2F %", "a+b c?d#e&f=g", "очередь-队列-🐇"], ids=["slash", "percent", "reserved", "non-ascii"]
)
def test_awkward_name_everywhere(admin, make_vhost, make_user, name):
    vhost = make_vhost(unique("vhost") + name)
    user = vhost.grant(make_user(name=unique("user") + name))
    vhost.sink(name)
    vhost.policy(name, "^$", {"max-length": 1})
    for collection in ("queues", "exchanges", "policies"):
        has(admin.get(vhost.path(collection, name)), {"name": name, "vhost": vhost.name})
    vhost.open(user).basic_publish(name, "", "m")
    assert vhost.drain(name) == ["m"]
    admin.delete(vhost.path("queues", name))
    assert admin.get(vhost.path("queues")) == []


def test_missing_things_are_404_with_a_json_body(admin, vhost):
    for route in (
        vhost.path("queues", "missing"),
        vhost.path("exchanges", "missing"),
        path("queues", unique("nowhere")),
        path("users", unique("nobody")),
        "connections/missing",
        "channels/missing",
        "no-such-route",
    ):
        response = admin.call("GET", route)
        assert response.status_code == 404, route
        has(response.json(), {"error": str, "reason": str})


def test_malformed_body_is_400_with_a_json_body(admin, vhost):
    response = admin.call(
        "PUT", vhost.path("queues", "q"), data="{not json", headers={"Content-Type": "application/json"}
    )
    assert response.status_code == 400
    assert {"error", "reason"} <= set(response.json())
    assert admin.get(vhost.path("queues")) == []


def test_json_with_a_charset_unknown_keys_and_a_trailing_slash(admin, vhost):
    assert (
        admin.status(
            "PUT",
            vhost.path("queues", "q"),
            data='{"durable": true, "name": "q", "unknown": 1}',
            headers={"Content-Type": "application/json; charset=utf-8"},
        )
        == 201
    )
    response = admin.call("GET", vhost.path("queues") + "/")
    assert response.headers["Content-Type"].startswith("application/json")
    assert names(response.json()) == ["q"]


def test_loose_requests_from_older_clients(admin, vhost):
    """Booleans as strings, [] for an empty table, no content type, and a body on DELETE."""
    assert (
        admin.status("PUT", vhost.path("queues", "q"), {"durable": "true", "auto_delete": "false", "arguments": []})
        == 201
    )
    assert (
        admin.status("PUT", vhost.path("exchanges", "x"), {"type": "fanout", "durable": "true", "arguments": []}) == 201
    )
    has(admin.get(vhost.path("queues", "q")), {"durable": True, "auto_delete": False})
    has(admin.get(vhost.path("exchanges", "x")), {"durable": True, "arguments": {}})
    message = '{"properties": {}, "routing_key": "q", "payload": "m", "payload_encoding": "string"}'
    assert admin.call("POST", vhost.path("exchanges", "amq.default", "publish"), data=message).json() == {
        "routed": True
    }
    assert admin.status("DELETE", vhost.path("queues", "q"), {"mode": "delete", "name": "q"}) == 204


def test_unsupported_method_is_405(admin):
    assert admin.status("DELETE", "overview") == 405
