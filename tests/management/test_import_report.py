"""What an import says that it did, and what a dry run says that it would do."""

import pytest
from entries import binding

from mgmt import QUORUM, names, path


def policy(name, definition, **more):
    return {"name": name, "pattern": "", "definition": definition, **more}


@pytest.fixture
def dry_run(admin, vhost):
    return lambda **sections: admin.post(vhost.path("definitions-dry-run"), sections).json()


def messages(report, section, name):
    return " | ".join(it["message"] for it in report["warnings"] if (it["section"], it["name"]) == (section, name))


def test_a_dry_run_lists_every_mistake_and_none_that_follows_from_another(admin, vhost, make_user):
    user, everything = make_user(create=False).name, {"configure": ".*", "write": ".*", "read": ".*"}
    document = {
        "users": [{"name": user, "password_hash": "?"}],
        "permissions": [{"user": name, **everything} for name in (user, "nobody")],
        "policies": [policy("p", {"max-lenght": 1, "expires": 0})],
        "queues": [{"name": "q", "arguments": {"x-expires": 0, "x-max-length": "9"}}, {"name": "r", "durable": 2}],
        "exchanges": [{"name": "x", "type": "tropic"}, {"name": "h", "type": "x-consistent-hash"}],
        "bindings": [binding("x", "q"), binding("x", "r"), binding("x", "lost"), binding("h", "q", "heavy")],
    }
    for section in document.keys() - {"users"}:
        document[section] = [{**entry, "vhost": vhost.name} for entry in document[section]]
    document["queues"] += [{"name": "s", "vhost": "absent"}, {"name": "t", "vhost": "absent", "arguments": 1}]
    errors = admin.post("definitions-dry-run", document).json()["errors"]
    expected = [
        ("users", 0, "base64"),
        ("permissions", 1, "nobody"),
        ("policies", 0, "expires"),
        ("policies", 0, "max-lenght"),
        ("queues", 0, "x-expires"),
        ("queues", 0, "x-max-length"),
        ("queues", 1, "durable"),
        ("queues", 2, "absent"),
        ("queues", 3, "arguments"),
        ("exchanges", 0, "tropic"),
        ("bindings", 2, "lost"),
        ("bindings", 3, "heavy"),
    ]
    assert [(it["section"], it["index"]) for it in errors] == [it[:2] for it in expected]
    assert [cause for (*_, cause), it in zip(expected, errors, strict=True) if cause not in it["message"]] == []
    assert admin.call("POST", "definitions", document).json()["reason"].endswith("2 more, which a dry run lists")
    assert admin.status("GET", path("users", user)) == 404


def test_a_dry_run_changes_nothing_and_gives_the_report_of_the_import(admin, vhost, dry_run):
    document = {"queues": [{"name": "q"}, {"name": "s", "durable": False, "arguments": {"x-queue-type": "stream"}}]}
    report = dry_run(**document)
    warning = {
        "kind": "skipped",
        "section": "queues",
        "index": 1,
        "vhost": vhost.name,
        "name": "s",
        "destination": None,
    }
    reason = "a stream must be durable and not auto-delete, as on RabbitMQ"
    assert report == {
        "loaded": {"queues": 1},
        "error_count": 0,
        "errors": [],
        "warning_count": 1,
        "warnings": [{**warning, "message": f"it is passed over, since {reason}"}],
    }
    assert admin.get(vhost.path("queues")) == []
    assert admin.post(vhost.path("definitions") + "?report=true", document).json() == report
    assert names(admin.get(vhost.path("queues"))) == ["q"]
    assert admin.status("POST", vhost.path("definitions"), document) == 204


def test_a_dry_run_is_for_administrators(vhost, make_user):
    user = vhost.grant(make_user("policymaker"))
    for route in ("definitions-dry-run", vhost.path("definitions-dry-run")):
        assert user.api.status("POST", route, {"queues": []}) == 401


def test_a_dry_run_meets_the_queue_limit(admin, vhost, dry_run):
    admin.put(vhost.path("vhost-limits", "max-queues"), {"value": 1})
    assert names(dry_run(queues=[{"name": name} for name in "abc"])["errors"]) == ["b", "c"]


def test_what_exists_with_other_settings_is_named_without_its_secrets(admin, vhost, make_user):
    user = vhost.grant(make_user())
    vhost.queue("q", {"x-max-length": 7})
    vhost.exchange("x")
    vhost.policy("p", "", {"max-length": 1})
    shovel = {"vhost": vhost.name, "component": "shovel", "name": "s"}
    admin.post("definitions", {"parameters": [{**shovel, "value": {"src-uri": "amqp://a:sesame@b"}}]})
    document = {
        "users": [{"name": user.name, "password": "sesame"}],
        "permissions": [{"vhost": vhost.name, "user": user.name, "configure": "", "write": ".*", "read": ".*"}],
        "parameters": [{**shovel, "value": {}}],
        "policies": [policy("p", {"max-length": 2}, vhost=vhost.name)],
        "queues": [{"vhost": vhost.name, "name": "q", "arguments": {"x-max-length": 99}}],
        "exchanges": [{"vhost": vhost.name, "name": "x", "type": "topic"}],
    }
    response = admin.post("definitions-dry-run", document)
    found = [(it["kind"], it["section"]) for it in response.json()["warnings"] if it["kind"] != "differs"]
    assert found == [("kept" if it in ("queues", "exchanges") else "replaced", it) for it in document]
    assert "'x-max-length' is 99 in the file and 7 before it" in messages(response.json(), "queues", "q")
    assert "sesame" not in response.text and admin.get(path("users", user.name))["password_hash"] not in response.text


def test_a_vhosts_own_export_has_no_warnings(admin, vhost, dry_run):
    vhost.sink("s")
    vhost.queue("q", {**QUORUM, "x-message-ttl": 5})
    vhost.policy("p", "", {"max-length": 1})
    vhost.operator_policy("o", "", {"expires": 100_000})
    admin.put(vhost.path("vhost-limits", "max-queues"), {"value": 2})
    report = dry_run(**admin.get(vhost.path("definitions")))
    assert (report["errors"], report["warnings"]) == ([], [])
    assert report["loaded"] == {"parameters": 2, "policies": 1, "queues": 2, "exchanges": 1, "bindings": 1}


def test_the_log_exchange_as_rabbitmqctl_exports_it_has_no_warning(admin):
    exchange = {"vhost": "/", "name": "amq.rabbitmq.log", "type": "topic", "durable": True, "auto_delete": False}
    assert admin.post("definitions-dry-run", {"exchanges": [exchange]}).json()["warnings"] == []


def test_each_classic_queue_that_takes_a_delivery_limit_is_named(vhost, dry_run):
    vhost.queue("old")
    queues = [
        {"name": "new"},
        {"name": "safe", "arguments": {"x-dead-letter-exchange": "x"}},
        {"name": "quorum", "arguments": QUORUM},
    ]
    report = dry_run(policies=[policy("p", {"delivery-limit": 3})], queues=queues)
    assert names(report["warnings"]) == ["new", "old", "p", "safe"]
    for queue, fate in [("old", "discarded"), ("new", "discarded"), ("safe", "dead-lettered")]:
        assert f"over 3 times is {fate}" in messages(report, "queues", queue)
    for_quorum = policy("p", {"delivery-limit": 3}, **{"apply-to": "quorum_queues"})
    assert dry_run(policies=[for_quorum], queues=queues)["warnings"] == []


@pytest.mark.parametrize(
    "arguments, definitions, cause",
    [
        ({"x-delivery-limit": 3}, [], "discarded"),
        ({"x-delayed-retry-min": 5}, [], "retry"),
        ({"x-message-deduplication": True}, [], "duplicates"),
        ({**QUORUM, "x-quorum-initial-group-size": 3}, [], "replicated"),
        (QUORUM, [{"overflow": "reject-publish-dlx"}], "drop-head"),
        (QUORUM, [{"dead-letter-exchange": "x", "dead-letter-strategy": "at-least-once"}], "keeps dead letters"),
        ({}, [{"max-length": 1}, {"max-length": 2}], "same priority"),
    ],
)
def test_a_queue_that_behaves_differently_is_named(dry_run, arguments, definitions, cause):
    policies = [policy(f"p{number}", definition) for number, definition in enumerate(definitions)]
    assert cause in messages(dry_run(policies=policies, queues=[{"name": "q", "arguments": arguments}]), "queues", "q")
