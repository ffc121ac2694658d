"""/api/definitions: export and import, of everything or of one vhost."""

import json

import pytest

from mgmt import exactly, has, names, path, unique

TOPOLOGY = ("queues", "exchanges", "bindings", "policies", "parameters")
PER_VHOST = (*TOPOLOGY, "permissions", "topic_permissions")


@pytest.fixture
def built(vhost):
    vhost.exchange("x", "topic", {"alternate-exchange": "s"})
    vhost.sink("s")
    vhost.queue("q", {"x-queue-type": "quorum", "x-max-length": 7})
    vhost.bind("x", "q", "a.#")
    vhost.bind("x", "s", "b.#", {"note": 1}, to="e")
    vhost.policy("p", "^q$", {"message-ttl": 600000}, priority=2, apply_to="queues")
    vhost.operator_policy("cap", ".*", {"max-length": 100})
    return vhost


def share(definitions, vhost):
    """The part of a whole export that belongs to one vhost."""
    return {kind: [item for item in definitions[kind] if item["vhost"] == vhost.name] for kind in PER_VHOST}


def unordered(definitions, kinds):
    return {kind: sorted(json.dumps(item, sort_keys=True) for item in definitions[kind]) for kind in kinds}


def test_whole_export(admin, built, make_user):
    user = built.grant(make_user("monitoring"), "^c", "^w", "^r")
    exported = has(admin.get("definitions"), {"rabbitmq_version": str, "global_parameters": list})
    assert built.name in names(exported["vhosts"])
    has(
        {u["name"]: u for u in exported["users"]}[user.name],
        {"tags": ["monitoring"], "password_hash": str, "hashing_algorithm": "rabbit_password_hashing_sha256"},
    )
    mine = share(exported, built)
    has({p["user"]: p for p in mine["permissions"]}[user.name], {"configure": "^c", "write": "^w", "read": "^r"})
    has(
        {q["name"]: q for q in mine["queues"]}["q"],
        {"durable": True, "auto_delete": False, "arguments": exactly({"x-queue-type": "quorum", "x-max-length": 7})},
    )
    has(
        {x["name"]: x for x in mine["exchanges"]}["x"],
        {
            "type": "topic",
            "durable": True,
            "auto_delete": False,
            "internal": False,
            "arguments": {"alternate-exchange": "s"},
        },
    )
    has(
        {b["routing_key"]: b for b in mine["bindings"]}["b.#"],
        {"source": "x", "destination": "s", "destination_type": "exchange", "arguments": {"note": 1}},
    )
    has(
        mine["policies"][0],
        {"name": "p", "pattern": "^q$", "apply-to": "queues", "priority": 2, "definition": {"message-ttl": 600000}},
    )
    has(
        mine["parameters"][0],
        {"component": "operator_policy", "name": "cap", "value": {"definition": {"max-length": 100}}},
    )


def test_export_omits_built_in_and_exclusive_things(admin, built):
    private = built.channel.queue_declare("", exclusive=True).method.queue
    built.channel.queue_bind(private, "x", "#")
    for exported in (share(admin.get("definitions"), built), admin.get(built.path("definitions"))):
        assert (names(exported["queues"]), names(exported["exchanges"])) == (["q", "s"], ["s", "x"])
        assert names(exported["bindings"], "destination") == ["q", "s", "s"]


def test_export_restores_a_deleted_vhost_and_user(admin, built, make_user):
    user = built.grant(make_user())
    exported = admin.get("definitions")
    backup = {
        **share(exported, built),
        "users": [u for u in exported["users"] if u["name"] == user.name],
        "vhosts": [v for v in exported["vhosts"] if v["name"] == built.name],
    }
    admin.delete(built.path("vhosts"))
    admin.delete(path("users", user.name))
    assert admin.status("POST", "definitions", backup) == 204
    assert unordered(share(admin.get("definitions"), built), PER_VHOST) == unordered(backup, PER_VHOST)
    built.open(user).basic_publish("x", "a.1", "m")
    assert built.drain("q") == ["m"]


def test_one_vhost_is_copied_into_another(admin, built, make_vhost):
    exported, copy = admin.get(built.path("definitions")), make_vhost()
    assert not any("vhost" in item for kind in TOPOLOGY for item in exported[kind])
    assert "users" not in exported
    assert admin.status("POST", copy.path("definitions"), exported) == 204
    assert unordered(admin.get(copy.path("definitions")), TOPOLOGY) == unordered(exported, TOPOLOGY)
    copy.send("b.1", "m", exchange="x")
    assert (copy.drain("s"), built.drain("s")) == (["m"], [])


def test_import_is_idempotent_and_only_adds(admin, built):
    exported = admin.get(built.path("definitions"))
    built.queue("later")
    built.send("q", "kept")
    before = unordered(admin.get(built.path("definitions")), TOPOLOGY)
    for _ in range(2):
        admin.post(built.path("definitions"), exported)
    assert unordered(admin.get(built.path("definitions")), TOPOLOGY) == before
    assert built.drain("q") == ["kept"]


def test_import_replaces_a_policy_but_not_a_queue(admin, built):
    admin.post(
        built.path("definitions"),
        {
            "policies": [
                {"name": "p", "pattern": "^q$", "apply-to": "queues", "priority": 0, "definition": {"max-length": 1}}
            ],
            "queues": [{"name": "q", "durable": True, "auto_delete": False, "arguments": {"x-max-length": 99}}],
        },
    )
    assert admin.get(built.path("policies", "p"))["definition"] == {"max-length": 1}
    has(admin.get(built.path("queues", "q")), {"type": "quorum", "arguments": {"x-max-length": 7}})


def test_import_as_a_form_upload(admin, vhost):
    document = json.dumps(
        {"queues": [{"name": "q", "vhost": vhost.name, "durable": True, "auto_delete": False, "arguments": {}}]}
    )
    assert (
        admin.status("POST", "definitions", files={"file": ("definitions.json", document, "application/json")}) == 204
    )
    assert names(admin.get(vhost.path("queues"))) == ["q"]


def test_bad_json_changes_nothing(admin, make_vhost):
    wanted = make_vhost(create=False)
    cut_short = json.dumps({"vhosts": [{"name": wanted.name}], "queues": []})[:-3]
    assert admin.status("POST", "definitions", data=cut_short, headers={"Content-Type": "application/json"}) == 400
    assert admin.status("GET", wanted.path("vhosts")) == 404


def test_invalid_contents_are_400(admin, vhost):
    policy = {"name": "p", "pattern": ".*", "apply-to": "all", "priority": 0, "definition": {"no-such-key": 1}}
    assert admin.status("POST", vhost.path("definitions"), {"policies": [policy]}) == 400
    assert (
        admin.status(
            "POST",
            "definitions",
            {
                "permissions": [
                    {"user": unique("nobody"), "vhost": vhost.name, "configure": "", "write": "", "read": ""}
                ]
            },
        )
        == 400
    )
    assert admin.get(vhost.path("policies")) == []
