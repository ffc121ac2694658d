"""The defaults, loose input and lesser routes that RabbitMQ's tools rely on."""

import base64

import pytest

from mgmt import exactly, has, names, path, unique, works

PATTERNS = {"configure": "^a", "write": "^b", "read": "^c"}


def test_a_put_is_transient_by_default_and_an_import_durable(admin, vhost):
    admin.put(vhost.path("queues", "put"))
    admin.put(vhost.path("exchanges", "put"))
    file = {"queues": [{"name": "imported"}], "exchanges": [{"name": "imported", "type": "direct"}]}
    admin.post(vhost.path("definitions"), file)
    for name, durable in [("put", False), ("imported", True)]:
        vhost.channel.queue_declare(name, durable=durable)
        vhost.channel.exchange_declare(name, "direct", durable=durable)


def test_a_protected_vhost_cannot_be_deleted(admin, vhost):
    route, protection = vhost.path("vhosts"), vhost.path("vhosts", "deletion", "protection")
    has(admin.get(route), {"protected_from_deletion": False})
    assert admin.status("POST", protection) == 204
    [exported] = [it for it in admin.get("definitions")["vhosts"] if it["name"] == vhost.name]
    admin.delete(protection)
    for protect in [
        lambda: admin.post(protection, None),
        lambda: admin.put(route, {"protected_from_deletion": True}),
        lambda: admin.post("definitions", {"vhosts": [{"name": vhost.name, "metadata": exported["metadata"]}]}),
    ]:
        protect()
        admin.put(route, {"description": "still protected"})
        assert admin.status("DELETE", route) == 412
        admin.delete(protection)
    admin.delete(route)
    assert admin.status("POST", protection) == 404


def test_base64_may_have_line_breaks(admin, vhost):
    vhost.queue("q")
    message = {"routing_key": "q", "payload": base64.encodebytes(b"m" * 200).decode(), "payload_encoding": "base64"}
    admin.post(vhost.path("exchanges", "amq.default", "publish"), message)
    assert vhost.drain("q") == ["m" * 200]


@pytest.mark.parametrize("value", ["", "True", "1"])
def test_a_lists_switch_is_off_unless_it_is_true(admin, vhost, value):
    vhost.queue("a")
    vhost.queue("b")
    listed = admin.get(vhost.path("queues"), sort="name", sort_reverse=value, page_size=1000)
    assert [queue["name"] for queue in listed] == ["a", "b"]
    assert admin.get(vhost.path("queues"), name="^a", use_regex=value) == []


@pytest.mark.parametrize("key", ["a+b%2Bc", "a%20b%2Bc"])
def test_a_space_in_a_properties_key(admin, vhost, key):
    vhost.queue("q")
    vhost.bind("amq.direct", "q", "a b+c")
    route = vhost.path("bindings", "e", "amq.direct", "q", "q", key)
    has(admin.get(route), {"routing_key": "a b+c", "properties_key": "a+b%2Bc"})
    admin.delete(route)
    assert admin.status("GET", route) == 404


def test_the_implicit_binding_is_listed_and_stays(admin, vhost):
    route = vhost.path("bindings", "e", "amq.default", "q", "jobs")
    assert admin.get(route) == []
    vhost.queue("jobs")
    assert admin.get(route) == [has(admin.get(f"{route}/jobs"), {"source": "", "routing_key": "jobs"})]
    assert admin.status("DELETE", f"{route}/jobs") == 401


def test_a_user_can_be_put_with_permissions(admin, vhost, make_vhost, make_user):
    route, user = path("users", make_user(create=False).name), {"password": "p", "tags": ""}
    for bad in [{unique("nowhere"): PATTERNS}, {vhost.name: {"read": ""}}, [vhost.name]]:
        assert admin.status("PUT", route, {**user, "permissions": bad}) == 400
    assert admin.status("PUT", route, {**user, "permissions": {vhost.name: PATTERNS}}) == 201
    assert admin.status("PUT", route, {**user, "permissions": {make_vhost().name: PATTERNS}}) == 204
    assert [{key: it[key] for key in PATTERNS} for it in admin.get(f"{route}/permissions")] == [PATTERNS] * 2


def test_only_monitoring_sees_the_limits_of_other_users(admin, make_user):
    own, watcher = make_user("management"), make_user("monitoring")
    for user in (own, watcher):
        admin.put(path("user-limits", user.name, "max-channels"), {"value": 5})
    expected = [{"user": own.name, "value": {"max-channels": 5}}]
    assert own.api.get("user-limits") == own.api.get(path("user-limits", own.name)) == expected
    assert watcher.api.get(path("user-limits", own.name)) == expected
    assert {own.api.status("GET", path("user-limits", name)) for name in (watcher.name, unique("nobody"))} == {401}


def test_a_policymaker_reads_the_parameters_that_hold_no_secret(admin, vhost, make_user):
    shovel = {"component": "shovel", "name": "s", "value": {"src-uri": "amqp://user:secret@host"}}
    limits = {"component": "vhost-limits", "name": "limits", "value": {"max-queues": 9}}
    admin.post(vhost.path("definitions"), {"parameters": [shovel, limits]})
    api = vhost.grant(make_user("policymaker")).api
    assert api.get("parameters") == [{**limits, "vhost": vhost.name}]
    assert api.status("GET", path("parameters", "shovel", vhost.name, "s")) == 404


def test_version_and_health(admin):
    overview = admin.get("overview")
    assert admin.get("version") == overview["rabbitmq_version"]
    for check in ["metadata-store/initialized", "metadata-store/initialized/with-data", "protocol-listener/AMQP"]:
        has(admin.get(f"health/checks/{check}"), {"status": "ok"})
    has(admin.get(path("healthchecks", "node", overview["node"])), {"status": "ok"})
    assert admin.status("GET", "healthchecks/node/other") == 404


def test_deprecated_features(vhost, make_user):
    api = vhost.grant(make_user("management")).api
    assert "global_qos" in names(api.get("deprecated-features"))
    vhost.queue("durable")
    vhost.channel.queue_declare("own", exclusive=True)
    assert api.get("deprecated-features/used") == []
    vhost.channel.queue_declare("transient")
    assert names(api.get("deprecated-features/used")) == ["transient_nonexcl_queues"]


def test_a_hashed_password_logs_in(admin, vhost, make_user):
    user = make_user(create=False)
    hashed = admin.get(path("auth", "hash_password", user.password))["ok"]
    admin.put(path("users", user.name), {"password_hash": hashed, "tags": ""})
    assert works(vhost.connect(vhost.grant(user)))


def test_a_queue_shows_its_type_and_its_heads_timestamp(admin, vhost):
    vhost.queue("q")
    route = vhost.path("queues", "q")
    has(admin.get(route), {"arguments": exactly({"x-queue-type": "classic"}), "head_message_timestamp": None})
    for timestamp in (77, 88):
        vhost.send("q", "m", timestamp=timestamp)
    for timestamp in (77, 88):
        has(admin.get(route), {"head_message_timestamp": timestamp})
        vhost.channel.basic_get("q", auto_ack=True)


def test_an_exclusive_queue_shows_its_owner_to_those_who_may_see_it(admin, vhost, make_user):
    owner, other = (vhost.grant(make_user("management")) for _ in range(2))
    vhost.open(other)
    vhost.open(owner).queue_declare("q", exclusive=True)
    [connection] = owner.api.get("connections", columns="name,peer_host,peer_port")
    for api in (admin, owner.api):
        assert api.get(vhost.path("queues"))[0]["owner_pid_details"] == connection
    assert "owner_pid_details" not in other.api.get(vhost.path("queues", "q"))
