"""Importing definitions: what is forgiven, and that a bad file changes nothing."""

import json

import pytest
from entries import binding

from mgmt import has, names, path


@pytest.mark.parametrize(
    "bad, entry",
    [
        ({"bindings": [binding("amq.fanout", "q"), binding("lost", "q")]}, 'bindings[1] "lost"'),
        ({"exchanges": [{"name": "x", "type": "odd"}]}, 'exchanges[0] "x"'),
        ({"exchanges": [{"name": "x" * 256, "type": "direct"}]}, "exchanges[0]"),
        ({"policies": [{"name": "p", "pattern": "", "definition": {"typo": 1}}]}, 'policies[0] "p"'),
        ({"policies": [{"name": "p"}]}, 'policies[0] "p"'),
        ({"exchanges": [{"name": "x"}]}, 'exchanges[0] "x"'),
    ],
)
def test_a_bad_entry_is_named_and_nothing_changes(admin, vhost, bad, entry):
    response = admin.call("POST", vhost.path("definitions"), {"queues": [{"name": "q"}], **bad})
    assert (response.status_code, response.json()["reason"][: len(entry)]) == (400, entry)
    assert admin.get(vhost.path("queues")) == []


@pytest.mark.parametrize("body", ["", "null", "[]", '{"queues": {}}'])
def test_what_is_no_definitions_file_is_refused(admin, body):
    assert admin.status("POST", "definitions", data=body) == 400


def test_byte_order_mark_passwordless_user_and_absent_vhost(admin, make_user):
    name = make_user(create=False).name
    document = {"users": [{"name": name, "tags": "a, b"}], "queues": [{"name": name}]}
    for _ in range(2):
        assert admin.status("POST", "definitions", data=json.dumps(document).encode("utf-8-sig")) == 204
    has(admin.get(path("users", name)), {"password_hash": "", "tags": ["a", "b"]})
    admin.delete(path("queues", "/", name))


def test_what_has_no_effect_is_kept_and_reported(admin, vhost):
    policy = {"name": "ha", "pattern": ".*", "definition": {"ha-mode": "all", "max-length": 1}}
    shovel = {"component": "shovel", "name": "s", "value": {"src-queue": "q"}}
    admin.post(vhost.path("definitions"), {"policies": [policy], "parameters": [shovel]})
    has(admin.get(vhost.path("policies", "ha")), {**policy, "inert_keys": ["ha-mode"]})
    assert admin.get(vhost.path("definitions"))["parameters"] == [shovel]


def test_another_nodes_shards_take_no_messages(admin, vhost):
    old = "sharding: x - rabbit@old - 0"
    document = {
        "policies": [{"name": "p", "pattern": "^x$", "definition": {"shards-per-node": 1}}],
        "exchanges": [{"name": "x", "type": "x-modulus-hash"}],
        "queues": [{"name": old}],
        "bindings": [binding("x", old)],
    }
    admin.post(vhost.path("definitions"), document)
    assert names(admin.get(vhost.path("queues"))) == ["sharding: x - leveret@localhost - 0"]
    has(admin.get(vhost.path("definitions")), {"queues": [], "bindings": []})


def test_a_clients_binding_is_not_doubled_by_its_own_export(admin, vhost):
    vhost.queue("q")
    vhost.channel.queue_bind("q", "amq.headers", "", {"size": 1, "colour": "red"})
    admin.post(vhost.path("definitions"), admin.get(vhost.path("definitions")))
    assert len(admin.get(vhost.path("exchanges", "amq.headers", "bindings", "source"))) == 1


def test_the_queue_limit_of_a_file_takes_effect_last(admin, vhost):
    limit = {"component": "vhost-limits", "name": "limits", "value": {"max-queues": 1}}
    admin.post(vhost.path("definitions"), {"parameters": [limit], "queues": [{"name": "a"}, {"name": "b"}]})
    assert names(admin.get(vhost.path("queues"))) == ["a", "b"]
    assert admin.status("POST", vhost.path("definitions"), {"queues": [{"name": "c"}]}) == 400


def test_an_export_replaces_bytes_that_are_not_utf8(admin, vhost):
    admin.put(vhost.path("queues") + "/caf%E9")
    assert names(admin.get(vhost.path("definitions"))["queues"]) == ["caf\ufffd"]


def test_a_whole_brokers_file_goes_into_one_vhost_without_its_users_and_vhosts(admin, vhost, make_vhost, make_user):
    user, other = make_user(create=False).name, make_vhost(create=False).name
    document = {"users": [{"name": user}], "vhosts": [{"name": other}], "queues": [{"name": "q", "vhost": other}]}
    admin.post(vhost.path("definitions"), document)
    assert names(admin.get(vhost.path("queues"))) == ["q"]
    assert admin.status("GET", path("users", user)) == admin.status("GET", path("vhosts", other)) == 404


def test_the_default_vhost_has_a_log_exchange_to_bind_to(admin, vhost):
    name = vhost.name
    admin.post("definitions", {"queues": [{"name": name}], "bindings": [binding("amq.rabbitmq.log", name)]})
    admin.delete(path("queues", "/", name))
    has(admin.get(path("exchanges", "/", "amq.rabbitmq.log")), {"type": "topic", "internal": True, "durable": True})
    assert admin.status("GET", vhost.path("exchanges", "amq.rabbitmq.log")) == 404
