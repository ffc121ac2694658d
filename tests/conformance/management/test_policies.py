"""/api/policies, and which policy an object gets."""

import pytest

from mgmt import QUORUM, eventually, exactly, has, numbered, path, unique

VALID = {"pattern": "^q", "definition": {"max-length": 5}}


def test_lifecycle(admin, vhost):
    route = vhost.path("policies", "p")
    assert admin.status("PUT", path("policies", unique("nowhere"), "p"), VALID) == 404
    assert admin.status("PUT", route, VALID) == 201
    has(admin.get(route), {"name": "p", "vhost": vhost.name, "apply-to": "all", "priority": 0, **VALID})
    replacement = {"pattern": "x$", "definition": exactly({"message-ttl": 9}), "apply-to": "queues", "priority": -3}
    assert admin.status("PUT", route, replacement) == 204
    for listing in (vhost.path("policies"), "policies"):
        [stored] = [p for p in admin.get(listing) if p["vhost"] == vhost.name]
        has(stored, replacement)
    assert admin.status("DELETE", route) == 204
    assert admin.status("GET", route) == 404


@pytest.mark.parametrize(
    "bodies",
    [
        [{"pattern": ".*"}, {"definition": {"max-length": 1}}, {**VALID, "definition": {}}],
        [{**VALID, "pattern": "("}, {**VALID, "apply-to": "cats"}, {**VALID, "priority": "high"}],
        [
            {**VALID, "definition": d}
            for d in (
                {"no-such-key": 1},
                {"max-length": -1},
                {"message-ttl": "soon"},
                {"expires": 0},
                {"overflow": "explode"},
                {"dead-letter-exchange": 1},
            )
        ],
    ],
    ids=["incomplete", "bad envelope", "bad definition"],
)
def test_invalid_policy_is_400_and_keeps_the_old_one(admin, vhost, bodies):
    route = vhost.path("policies", "p")
    admin.put(route, VALID)
    before = admin.get(route)
    for body in bodies:
        assert admin.status("PUT", route, body) == 400, body
    assert admin.get(route) == before


def test_only_the_highest_priority_applies(admin, vhost):
    vhost.queue("q")
    vhost.policy("high", "^q$", {"max-length": 3}, priority=5)
    vhost.policy("low", "q", {"max-length": 1, "message-ttl": 60000}, priority=1)
    assert vhost.policy_of("q") == "high"
    vhost.send("q", *numbered(5))
    assert vhost.depth("q") == 3
    admin.delete(vhost.path("policies", "high"))
    assert vhost.policy_of("q") == "low"
    eventually(lambda: vhost.depth("q") == 1)


def test_keys_of_lower_policies_are_not_merged_in(vhost):
    vhost.queue("q")
    vhost.policy("high", "^q$", {"message-ttl": 600000}, priority=1)
    vhost.policy("low", "^q$", {"max-length": 1})
    vhost.send("q", *numbered(3))
    assert vhost.depth("q") == 3


def test_pattern_is_unanchored_and_covers_later_queues(vhost):
    vhost.policy("p", r"\.tmp", {"max-length": 1})
    for name in ("a.tmp.b", "a-tmp"):
        vhost.channel.queue_declare(name, durable=True)
        vhost.send(name, *numbered(2))
    assert (vhost.depth("a.tmp.b"), vhost.depth("a-tmp")) == (1, 2)


def test_apply_to_separates_queues_from_exchanges(admin, vhost):
    vhost.sink("same")
    vhost.policy("for-queues", "^same$", {"max-length": 1}, priority=2, apply_to="queues")
    vhost.policy("for-exchanges", "^same$", {"alternate-exchange": "ae"}, priority=1, apply_to="exchanges")
    assert vhost.policy_of("same") == "for-queues"
    admin.shows(vhost.path("exchanges", "same"), {"policy": "for-exchanges"})


def test_apply_to_separates_queue_types(admin, vhost):
    vhost.policy("classic", ".*", {"max-length": 1}, priority=2, apply_to="classic_queues")
    vhost.policy("quorum", ".*", {"delivery-limit": 7}, priority=1, apply_to="quorum_queues")
    vhost.queue("c")
    vhost.queue("q", QUORUM)
    assert vhost.policy_of("c") == "classic"
    admin.shows(
        vhost.path("queues", "q"),
        {"policy": "quorum", "effective_policy_definition": exactly({"delivery-limit": 7}), "delivery_limit": 7},
    )


def test_policy_does_not_become_an_argument(admin, vhost):
    vhost.policy("p", "^q$", {"max-length": 5})
    vhost.channel.queue_declare("q", durable=True)
    assert vhost.policy_of("q") == "p"
    assert "x-max-length" not in admin.get(vhost.path("queues", "q"))["arguments"]
    assert vhost.channel.queue_declare("q", durable=True).method.queue == "q"
