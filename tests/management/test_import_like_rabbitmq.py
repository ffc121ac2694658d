"""Files that RabbitMQ 4.2 loads have the same result here."""

import pytest
from entries import binding

from mgmt import QUORUM, channel_error, has, names, numbered, password_hash, path

STREAM = {"x-queue-type": "stream"}


@pytest.fixture
def load(admin, vhost):
    """Imports into the vhost, and gives the kind and the name of each warning."""

    def load(**sections):
        for section in sections.keys() - {"users", "vhosts", "rabbit_version"}:
            sections[section] = [{**entry, "vhost": vhost.name} for entry in sections[section]]
        report = admin.post("definitions?report=true", sections).json()
        return [(warning["kind"], warning["name"]) for warning in report["warnings"]]

    return load


@pytest.fixture
def user(make_user):
    return make_user(create=False)


def test_the_limits_that_rabbitmqctl_exports(admin, vhost, load):
    limits = {"component": "vhost-limits", "name": "limits", "value": {"max-queues": 500}}
    assert load(vhosts=[{"name": vhost.name, "limits": [["max-queues", 500]]}], parameters=[limits]) == []
    assert admin.get(vhost.path("vhost-limits"))[0]["value"] == {"max-queues": 500}
    assert load(parameters=[{**limits, "value": {"max-connections": 9}}]) == [("replaced", "limits")]
    assert admin.get(vhost.path("vhost-limits"))[0]["value"] == {"max-connections": 9}


@pytest.mark.parametrize("spell", [dict, lambda limits: list(limits.items())], ids=["object", "pairs"])
def test_limits_in_a_vhost_alone_take_effect_after_its_queues(admin, vhost, load, spell):
    admin.put(vhost.path("vhost-limits", "max-connections"), {"value": 9})
    for queues in ("ab", "cd"):
        entry = {"name": vhost.name, "limits": spell({"max-queues": 1})}
        assert load(vhosts=[entry], queues=[{"name": name} for name in queues]) == [("differs", vhost.name)]
    assert admin.get(vhost.path("vhost-limits"))[0]["value"] == {"max-connections": 9, "max-queues": 1}
    assert names(admin.get(vhost.path("queues"))) == list("abcd")
    assert admin.status("PUT", vhost.path("queues", "e"), {}) == 400


def test_the_parameter_wins_over_the_limits_in_a_vhost(admin, vhost, load):
    admin.put(vhost.path("vhost-limits", "max-queues"), {"value": 1})
    limits = {"component": "vhost-limits", "name": "limits", "value": {"max-queues": 500}}
    warnings = load(vhosts=[{"name": vhost.name, "limits": [["max-connections", 0]]}], parameters=[limits])
    assert warnings == [("replaced", "limits"), ("skipped", vhost.name)]
    assert admin.get(vhost.path("vhost-limits"))[0]["value"] == {"max-queues": 500}


def test_an_export_of_our_own_brings_back_a_queue_that_the_broker_named(admin, vhost):
    name = vhost.channel.queue_declare("", durable=True).method.queue
    vhost.channel.queue_bind(name, "amq.fanout")
    exported = admin.get(vhost.path("definitions"))
    vhost.channel.queue_delete(name)
    assert admin.post(vhost.path("definitions") + "?report=true", exported).json()["warnings"] == []
    vhost.send("", "m", exchange="amq.fanout")
    assert vhost.drain(name) == ["m"]


@pytest.mark.parametrize(
    "field, kind",
    [
        ({"limits": {"max-tables": 0}}, "skipped"),
        ({"limits": "none"}, "skipped"),
        ({"default_queue_type": "quorum"}, "skipped"),
    ],
)
def test_a_field_of_a_vhost_that_has_no_effect(admin, vhost, load, field, kind):
    assert load(vhosts=[{"name": vhost.name, **field}]) == [(kind, vhost.name)]
    vhost.queue("q")
    assert admin.get(vhost.path("queues", "q"))["type"] == "classic"


def test_the_metadata_of_a_vhost_wins(admin, vhost, load):
    metadata = {"description": "inner", "tags": [" a "], "default_queue_type": "rabbit_quorum_queue"}
    load(vhosts=[{"name": vhost.name, "description": "outer", "tags": ["b"], "metadata": metadata}])
    has(admin.get(vhost.path("vhosts")), {"description": "inner", "tags": ["a"], "default_queue_type": "quorum"})


@pytest.mark.parametrize("named", [{}, {"hashing_algorithm": "rabbit_password_hashing_md5"}], ids=["3.5", "named"])
def test_a_user_with_an_md5_hash_logs_in(admin, vhost, load, user, named):
    entry = {"name": user.name, "tags": "management", "password_hash": password_hash(user.password, "md5"), **named}
    assert load(rabbit_version="3.5.7", users=[entry]) == [("password", user.name)]
    assert user.api.status("GET", "whoami") == 200
    assert vhost.open(vhost.grant(user)).is_open
    assert admin.get(path("users", user.name))["hashing_algorithm"] == "rabbit_password_hashing_md5"

    admin.put(path("users", user.name), {"tags": "management", "password": "another", **named})
    assert admin.get(path("users", user.name))["hashing_algorithm"] == "rabbit_password_hashing_sha256"
    assert user.api.status("GET", "whoami") == 401


def test_a_hash_with_line_breaks_and_no_algorithm(load, user):
    digits = password_hash(user.password, "sha512")
    assert (
        load(users=[{"name": user.name, "tags": [" management"], "password_hash": f"{digits[:76]}\n{digits[76:]}\n"}])
        == []
    )
    assert user.api.status("GET", "whoami") == 200


@pytest.mark.parametrize("algorithm", ["rabbit_password_hashing_sha512", "SHA256"])
def test_a_hash_that_nothing_matches_is_warned_of(load, user, algorithm):
    entry = {"name": user.name, "tags": "management", "password_hash": password_hash(user.password)}
    assert load(users=[{**entry, "hashing_algorithm": algorithm}]) == [("password", user.name)]
    assert user.api.status("GET", "whoami") == 401


def test_the_administrator_flag_and_permissions_of_a_user(admin, vhost, load, user):
    patterns = {"configure": "a", "write": "b", "read": "c"}
    entry = {"name": user.name, "password": user.password, "administrator": True, "permissions": {vhost.name: patterns}}
    assert [load(users=[entry]), load(users=[entry])] == [[], []]
    assert user.api.get("whoami")["tags"] == ["administrator"]
    has(admin.get(vhost.path("permissions", user.name)), patterns)


@pytest.mark.parametrize("field", [{"type": "quorum"}, {"type": "stream"}, {"exclusive": True}, {"auto-delete": True}])
def test_a_field_of_a_queue_that_has_no_effect(vhost, load, field):
    assert load(queues=[{"name": "q", **field}]) == [("skipped", "q")]
    assert vhost.channel.queue_declare("q", durable=True).method.queue == "q"


def test_the_type_field_has_no_effect_in_a_put_either(admin, vhost):
    admin.put(vhost.path("queues", "q"), {"durable": True, "type": "quorum"})
    assert admin.get(vhost.path("queues", "q"))["type"] == "classic"


@pytest.mark.parametrize(
    "queue",
    [
        {"name": "log", "auto_delete": True, "arguments": STREAM},
        {"name": "amq.gen-abc"},
        {"name": "brief", "durable": False, "arguments": QUORUM},
        {"name": ""},
    ],
)
def test_a_queue_is_passed_over_with_its_bindings(admin, vhost, load, queue):
    bindings = [binding("amq.fanout", name) for name in (queue["name"], "q")]
    warnings = load(queues=[queue, {"name": "q"}], bindings=bindings)
    assert warnings == [("skipped", queue["name"]), ("skipped", "amq.fanout")]
    assert names(admin.get(vhost.path("queues"))) == ["q"]
    vhost.send("", "m", exchange="amq.fanout")
    assert vhost.drain("q") == ["m"]


def test_a_vhost_whose_queues_are_streams_by_default(admin, vhost, load):
    queues = [{"name": "log"}, {"name": "brief", "durable": False}, {"name": "q", "arguments": QUORUM}]
    warnings = load(vhosts=[{"name": vhost.name, "metadata": {"default_queue_type": "stream"}}], queues=queues)
    assert warnings == [("replaced", vhost.name)]
    types = {queue["name"]: queue["type"] for queue in admin.get(vhost.path("queues"))}
    assert types == {"log": "stream", "brief": "classic", "q": "quorum"}


def test_arguments_that_rabbitmq_does_not_check(admin, vhost, load):
    arguments = {**QUORUM, "x-consumer-timeout": 0, "x-delivery-limit": 3.0, "x-max-length": 10**30}
    exchange = {"name": "x", "type": "direct", "arguments": {"alternate-exchange": 5}}
    warnings = load(queues=[{"name": "q", "arguments": arguments}], exchanges=[exchange])
    assert warnings == [("skipped", "q"), ("skipped", "x")]
    loaded = admin.get(vhost.path("queues", "q"))["arguments"]
    assert loaded == {**QUORUM, "x-delivery-limit": 3, "x-max-length": 2**63 - 1}


def test_of_two_entries_with_one_name_the_first_counts(admin, vhost, load):
    queues = [{"name": "q", "arguments": {"x-max-length": length}} for length in (1, 2)]
    exchanges = [{"name": "x", "type": kind} for kind in ("topic", "direct")]
    assert load(queues=queues, exchanges=exchanges) == [("kept", "q"), ("kept", "x")]
    assert admin.get(vhost.path("queues", "q"))["arguments"]["x-max-length"] == 1
    assert admin.get(vhost.path("exchanges", "x"))["type"] == "topic"


def test_bindings_of_the_default_exchange_route_nothing(vhost, load):
    bindings = [binding("", "q", "q"), binding("", "q", "other"), binding("amq.fanout", "", to="exchange")]
    assert load(queues=[{"name": "q"}], bindings=bindings) == [("skipped", ""), ("skipped", "amq.fanout")]
    vhost.send("other", "lost")
    vhost.send("q", "lost", exchange="amq.fanout")
    assert vhost.drain("q") == []


def test_the_exchanges_of_missing_plugins_are_passed_over(admin, vhost, load):
    warnings = load(
        queues=[{"name": "q", "arguments": {"x-dead-letter-exchange": "x"}}],
        exchanges=[{"name": "x", "type": "x-recent-history"}],
        bindings=[binding("x", "q"), binding("amq.topic", "x", to="exchange"), binding("amq.rabbitmq.event", "q")],
    )
    assert warnings == [
        *(("skipped", name) for name in ("x", "x", "amq.topic", "amq.rabbitmq.event")),
        ("differs", "q"),
    ]
    has(admin.get(vhost.path("definitions")), {"exchanges": [], "bindings": []})


def test_local_random_exchange(vhost, load):
    queues = [{"name": "a"}, {"name": "b"}, {"name": "quorum", "arguments": QUORUM}]
    exchanges = [{"name": "x", "type": "x-local-random"}]
    assert load(queues=queues, exchanges=exchanges, bindings=[binding("x", "a"), binding("x", "b")]) == []
    vhost.send("any", *numbered(40), exchange="x")
    depths = [vhost.depth("a"), vhost.depth("b")]
    assert all(depths) and sum(depths) == 40
    for queue, key in [("a", "key"), ("quorum", "")]:
        with channel_error(406):
            vhost.channel.queue_bind(queue, "x", key)


@pytest.mark.parametrize("priority, loaded, warnings", [(1.0, 1, []), (1.5, 2, [("differs", "p")])])
def test_a_priority_with_a_point(admin, vhost, load, priority, loaded, warnings):
    policy = {"name": "p", "pattern": "", "definition": {"max-length": 1}, "priority": priority}
    assert load(policies=[policy]) == warnings
    assert admin.get(vhost.path("policies", "p"))["priority"] == loaded


def test_policy_values_that_rabbitmq_takes(vhost, load):
    policy = {"name": "p", "pattern": "", "definition": {"consumer-timeout": 0, "max-length": 10**30}}
    value = {"pattern": "", "definition": {"queue-master-locator": "client-local"}}
    parameter = {"component": "operator_policy", "name": "o", "value": value}
    assert load(policies=[policy], parameters=[parameter], queues=[{"name": "q"}]) == [("differs", "p")]
    assert vhost.policy_of("q") == "p"


@pytest.mark.parametrize("document", [{}, {"policies": ["a note"]}, {"queues": [], "exchange": [{"name": "x"}]}])
def test_what_defines_nothing_loads_with_a_warning(admin, vhost, document):
    report = admin.post(vhost.path("definitions") + "?report=true", document).json()
    assert (report["loaded"], [warning["kind"] for warning in report["warnings"]]) == ({}, ["skipped"])
