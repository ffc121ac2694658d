"""/api/bindings. A binding is addressed by its properties_key."""

from urllib.parse import unquote

import pytest

from mgmt import exactly, has, path


@pytest.fixture
def between(vhost):
    vhost.exchange("x", "topic")
    vhost.queue("q")
    return vhost.path("bindings", "e", "x", "q", "q")


def test_lifecycle(admin, vhost, between):
    for _ in range(2):
        assert admin.status("POST", between, {"routing_key": "a.b"}) == 201
    shape = {
        "vhost": vhost.name,
        "source": "x",
        "destination": "q",
        "destination_type": "queue",
        "routing_key": "a.b",
        "arguments": {},
        "properties_key": "a.b",
    }
    has(admin.get(f"{between}/a.b"), shape)
    for listing in (
        between,
        "bindings",
        vhost.path("bindings"),
        vhost.path("queues", "q", "bindings"),
        vhost.path("exchanges", "x", "bindings", "source"),
    ):
        [binding] = [b for b in admin.get(listing) if (b["vhost"], b["source"]) == (vhost.name, "x")]
        has(binding, shape)
    vhost.send("a.b", "bound", exchange="x")
    assert admin.status("DELETE", f"{between}/a.b") == 204
    assert admin.status("GET", f"{between}/a.b") == 404
    vhost.send("a.b", "unbound", exchange="x")
    assert vhost.drain("q") == ["bound"]


def test_empty_routing_key_is_a_tilde(admin, between):
    admin.post(between, {})
    has(admin.get(between)[0], {"routing_key": "", "properties_key": "~"})
    admin.delete(f"{between}/~")
    assert admin.get(between) == []


def test_location_ends_in_the_properties_key(admin, vhost, between):
    """Terraform reads the key from this header and later deletes by it."""
    for key, arguments in [("plain", {}), ("a.*.#", {}), ("a/b c~é%", {}), ("k", {"n": 1}), ("", {"n": 1})]:
        location = vhost.bind("x", "q", key, arguments).headers["Location"]
        properties_key = unquote(location.rsplit("/", 1)[-1])
        [binding] = admin.get(between)
        has(binding, {"routing_key": key, "arguments": exactly(arguments), "properties_key": properties_key})
        admin.delete(f"{between}/{path(properties_key)}")


def test_bindings_that_differ_only_in_arguments(admin, vhost):
    vhost.queue("q")
    vhost.bind("amq.headers", "q", arguments={"x-match": "all", "colour": "red"})
    vhost.channel.queue_bind("q", "amq.headers", "", {"x-match": "all", "colour": "blue"})
    between = vhost.path("bindings", "e", "amq.headers", "q", "q")
    keys = {b["arguments"]["colour"]: b["properties_key"] for b in admin.get(between)}
    admin.delete(f"{between}/{path(keys['blue'])}")
    for colour in ("red", "blue"):
        vhost.send("", colour, exchange="amq.headers", headers={"colour": colour})
    assert vhost.drain("q") == ["red"]


def test_exchange_to_exchange(admin, vhost):
    vhost.exchange("x")
    vhost.sink("s")
    between = vhost.path("bindings", "e", "x", "e", "s")
    assert admin.status("POST", between, {"routing_key": "k"}) == 201
    for listing in (between, vhost.path("exchanges", "s", "bindings", "destination")):
        [binding] = admin.get(listing)
        has(binding, {"source": "x", "destination": "s", "destination_type": "exchange", "properties_key": "k"})
    vhost.send("k", "bound", exchange="x")
    admin.delete(f"{between}/k")
    vhost.send("k", "unbound", exchange="x")
    assert vhost.drain("s") == ["bound"]


def test_default_binding_is_listed_and_bad_ends_are_refused(admin, vhost, between):
    assert admin.status("POST", vhost.path("bindings", "e", "x", "q", "missing"), {}) == 404
    assert admin.status("POST", vhost.path("bindings", "e", "missing", "q", "q"), {}) == 404
    assert admin.status("POST", vhost.path("bindings", "e", "amq.default", "q", "q"), {}) in (400, 401)
    [binding] = admin.get(vhost.path("bindings"))
    has(binding, {"source": "", "destination": "q", "destination_type": "queue", "routing_key": "q"})
