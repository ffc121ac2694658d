"""Upstream parameters, /api/federation-links, and taking federation away."""

import pytest

from mgmt import eventually, has
from sites import NEAR


def test_invalid_upstream_set_or_policy_is_400(near, far):
    uri = {"uri": far.uri}
    for value in (
        {},
        {"uri": "nonsense"},
        {**uri, "ack-mode": "sometimes"},
        {**uri, "max-hops": "many"},
        {**uri, "no-such-key": 1},
    ):
        assert NEAR.status("PUT", near.path("parameters/federation-upstream", "up"), {"value": value}) == 400, value
    assert NEAR.status("PUT", near.path("parameters/federation-upstream-set", "s"), {"value": [{"queue": "q"}]}) == 400
    for definition in (
        {"federation-upstream": 1},
        {"federation-upstream-pattern": "("},
        {"federation-upstream": "up", "federation-upstream-set": "all"},
    ):
        assert NEAR.status("PUT", near.path("policies", "p"), {"pattern": "x", "definition": definition}) == 400
    near.upstream(far)
    assert [p["name"] for p in NEAR.get(near.path("parameters/federation-upstream"))] == ["up"]


def test_link_status_and_restart(near, far):
    near.sink("x")
    link = has(
        near.federate("x", far),
        {
            "type": "exchange",
            "vhost": near.name,
            "exchange": "x",
            "upstream": "up",
            "upstream_exchange": "x",
            "uri": far.bare_uri,
            "id": str,
            "node": str,
            "timestamp": str,
        },
    )
    assert far.password not in str(link)
    assert [each["id"] for each in NEAR.get("federation-links") if each["vhost"] == near.name] == [link["id"]]
    before = eventually(far.connections)
    NEAR.delete(near.path("federation-links/vhost", link["id"], link["node"], "restart"))
    eventually(lambda: (now := far.connections()) and not now & before)
    near.links_run(1)
    eventually(lambda: far.routes("x", "k", "m"))
    assert near.ch.take("out").text == "m"


def test_refused_link_shows_its_error_and_keeps_trying(near, far):
    near.sink("x")
    far.bar()
    near.upstream(far)
    near.policy("^x$", {"federation-upstream": "up"})
    [link] = eventually(lambda: [link for link in near.links() if link["status"] == "error"])
    assert link["error"] and far.password not in str(link)
    near.ch.publish("x", "k", "local")
    assert near.ch.drain("out") == ["local"]
    far.admit()
    near.links_run(1)


@pytest.mark.parametrize(
    "route",
    [("policies", "p"), ("parameters/federation-upstream", "up"), ("exchanges", "x")],
    ids=["policy", "upstream", "exchange"],
)
def test_removal_leaves_nothing_upstream(near, far, route):
    def theirs():
        return {item["name"] for kind in ("queues", "exchanges") for item in far.api.get(far.path(kind))}

    near.sink("x")
    far.exchange("x")
    before = theirs()
    near.federate("x", far)
    eventually(lambda: far.routes("x", "k"))
    NEAR.delete(near.path(*route))
    eventually(lambda: near.links() == [] and theirs() == before and not far.connections())
    assert not far.routes("x", "k")
