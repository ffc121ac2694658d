"""Operator policies cap what policies and arguments ask for."""

from mgmt import eventually, exactly, has, numbered

POLICY = {"pattern": "^q", "definition": {"max-length": 5}, "apply-to": "queues", "priority": 2}


def test_lifecycle_is_separate_from_policies(admin, vhost):
    route = vhost.path("operator-policies", "p")
    assert admin.status("PUT", route, POLICY) == 201
    assert admin.status("PUT", route, POLICY) == 204
    has(admin.get(route), {"name": "p", "vhost": vhost.name, **POLICY})
    for listing in (vhost.path("operator-policies"), "operator-policies"):
        assert [p["name"] for p in admin.get(listing) if p["vhost"] == vhost.name] == ["p"]
    assert admin.get(vhost.path("policies")) == []
    assert admin.status("DELETE", route) == 204
    assert admin.status("GET", route) == 404


def test_keys_that_reroute_messages_are_refused(admin, vhost):
    for key in ("dead-letter-exchange", "alternate-exchange"):
        assert admin.status("PUT", vhost.path("operator-policies", "p"), {**POLICY, "definition": {key: "x"}}) == 400


def test_merges_with_a_policy_taking_the_lower_number(admin, vhost):
    vhost.queue("q")
    vhost.policy("user", "^q$", {"max-length": 9, "message-ttl": 60000, "dead-letter-exchange": "dead"})
    vhost.operator_policy("cap", "^q$", {"max-length": 2, "message-ttl": 90000, "expires": 600000})
    merged = exactly({"max-length": 2, "message-ttl": 60000, "dead-letter-exchange": "dead", "expires": 600000})
    admin.shows(
        vhost.path("queues", "q"), {"policy": "user", "operator_policy": "cap", "effective_policy_definition": merged}
    )
    vhost.send("q", *numbered(4))
    assert vhost.drain("q") == ["2", "3"]


def test_caps_an_argument_until_deleted(admin, vhost):
    vhost.queue("q", {"x-max-length": 4})
    vhost.send("q", *numbered(4))
    vhost.operator_policy("cap", ".*", {"max-length": 1})
    eventually(lambda: vhost.depth("q") == 1)
    admin.delete(vhost.path("operator-policies", "cap"))
    vhost.send("q", *numbered(6))
    assert vhost.depth("q") == 4
