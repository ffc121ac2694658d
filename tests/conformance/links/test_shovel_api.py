"""/api/parameters/shovel and /api/shovels."""

import pytest

from mgmt import eventually, exactly, has, path
from sites import NEAR, QUEUES


def test_parameter_is_stored_as_given_and_can_be_replaced(near, far):
    route, value = near.path("parameters/shovel", "s"), {"src-uri": near.uri, "dest-uri": far.uri, **QUEUES}
    assert NEAR.status("PUT", route, {"value": value}) == 201
    has(NEAR.get(route), {"component": "shovel", "vhost": near.name, "name": "s", "value": exactly(value)})
    near.shovel_runs()
    assert NEAR.status("PUT", route, {"value": {**value, "dest-queue": "new"}}) == 204
    eventually(lambda: near.shovel_runs()["dest_queue"] == "new")
    near.ch.put("in", "a", "b")
    assert far.bodies_before("new", "b") == ["a"]
    assert far.ch.depth("out") == 0


def test_invalid_definition_is_400(near):
    route, valid = near.path("parameters/shovel", "s"), {"src-uri": near.uri, "dest-uri": near.uri, **QUEUES}
    lacking = [{k: v for k, v in valid.items() if k != key} for key in ("src-uri", "dest-uri", "src-queue")]
    wrong = [
        {**valid, **change}
        for change in (
            {"src-exchange": "x"},
            {"dest-exchange": "x"},
            {"src-uri": "nonsense"},
            {"dest-uri": [near.uri, "nonsense"]},
            {"ack-mode": "sometimes"},
            {"src-prefetch-count": "many"},
            {"src-delete-after": "soon"},
            {"no-such-key": 1},
            {"ack-mode": "no-ack", "src-delete-after": 5},
            {"dest-publish-properties": {"colour": "red"}},
        )
    ]
    for value in lacking + wrong:
        response = NEAR.call("PUT", route, {"value": value})
        assert response.status_code == 400, value
        has(response.json(), {"error": str, "reason": str})
    assert NEAR.status("GET", route) == 404


def test_local_uri_needs_access_to_its_vhost(near, make_site):
    private, route = make_site(NEAR), near.path("parameters/shovel", "s")
    NEAR.put(path("users", near.user), {"password": near.password, "tags": "policymaker"})

    def put(source):
        value = {"src-uri": source.local_uri, "dest-uri": near.local_uri, **QUEUES}
        return NEAR.status("PUT", route, {"value": value}, auth=(near.user, near.password))

    assert (put(private), put(near)) == (400, 201)


def test_status_has_the_ends_and_no_passwords(near, far):
    far.sink("x")
    near.shovel(near, far, {"src-queue": "in", "dest-exchange": "x", "dest-exchange-key": "k"})
    status = has(
        near.shovel_runs(),
        {
            "name": "s",
            "vhost": near.name,
            "type": "dynamic",
            "node": str,
            "timestamp": str,
            "src_protocol": "amqp091",
            "src_uri": near.bare_uri,
            "src_queue": "in",
            "dest_protocol": "amqp091",
            "dest_uri": far.bare_uri,
            "dest_exchange": "x",
            "dest_exchange_key": "k",
        },
    )
    assert near.password not in str(status) and far.password not in str(status)
    assert [s["name"] for s in NEAR.get("shovels") if s.get("vhost") == near.name] == ["s"]


def test_restart_makes_new_connections(near, far):
    near.shovel(near, far, QUEUES)
    near.shovel_runs()
    before = eventually(far.connections)
    NEAR.delete(near.path("shovels/vhost", "s", "restart"))
    eventually(lambda: (now := far.connections()) and not now & before)
    near.ch.put("in", "m")
    assert far.ch.take("out").text == "m"
    assert NEAR.status("DELETE", near.path("shovels/vhost", "missing", "restart")) == 404


@pytest.mark.parametrize("route", [("parameters/shovel", "s"), ("vhosts",)], ids=["parameter", "vhost"])
def test_deleting_stops_it_and_keeps_the_queues(near, far, route):
    near.shovel(far, far, QUEUES)
    near.shovel_runs()
    NEAR.delete(near.path(*route))
    eventually(lambda: not far.connections() and not [s for s in NEAR.get("shovels") if s.get("vhost") == near.name])
    far.ch.put("in", "m")
    assert (far.ch.drain("in"), far.ch.drain("out")) == (["m"], [])


def test_imported_definitions_start_shovels_and_federation(near, far):
    far.queue("in", "shovelled")
    parameters = [
        {"component": "shovel", "name": "s", "value": {"src-uri": far.uri, "dest-uri": near.local_uri, **QUEUES}},
        {"component": "federation-upstream", "name": "up", "value": {"uri": far.uri}},
    ]
    near.sink("x")
    NEAR.post(
        "definitions",
        {
            "parameters": [{**parameter, "vhost": near.name} for parameter in parameters],
            "policies": [
                {"vhost": near.name, "name": "p", "pattern": "^x$", "definition": {"federation-upstream": "up"}}
            ],
        },
    )
    assert near.ch.take("out").text == "shovelled"
    near.links_run(1)
    exported = [p for p in NEAR.get("definitions")["parameters"] if p["vhost"] == near.name]
    assert {p["name"]: p["value"] for p in exported} == {p["name"]: p["value"] for p in parameters}
