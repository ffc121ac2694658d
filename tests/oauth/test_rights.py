"""What scopes grant, and that a token's holder is never the stored user of the same name."""

import re
import shutil
from pathlib import Path
from urllib.parse import quote

import pytest

from audit_trail import ROUTES
from issuer import AUDIENCE
from pairs import sites
from processes import Cluster, eventually
from tokens import EVERYTHING, refused
from trusting import SCOPES, bearer

ALL = {"configure": ".*", "write": ".*", "read": ".*"}


@pytest.mark.parametrize(
    ("pattern", "allowed", "forbidden"),
    [
        ("a.b", ["a.b"], ["aXb", "a.bc", "ca.b"]),
        ("a*b*b", ["abb", "a-b-b", "abbab"], ["ab", "abba"]),
        ("*.tmp", [".tmp", "a.tmp.tmp"], ["a.tmp2"]),
        ("a%2Fb%2A%25+%C3%A9", ["a/b*% é"], ["a/bc% é"]),
        ("{vhost}-{sub}-*", ["/-alice-1"], ["/-bob-1", "x-alice-1"]),
        ("team-{team}", ["team-*"], ["team-red"]),
        ("x-{missing}", [], ["x-", "x-missing", "x-{missing}"]),
        ("a/b/c", [], ["a", "a/b/c"]),
    ],
)
def test_patterns(broker, issuer, pattern, allowed, forbidden):
    token = issuer.token("tag:management", "read:%2F/nothing", f"configure:%2F/{pattern}", team="*")
    statuses = [broker.http("PUT", f"queues/%2F/{quote(it, safe='')}", {}, token) for it in allowed + forbidden]
    assert [it.status_code for it in statuses] == [201] * len(allowed) + [401] * len(forbidden)


def test_a_topic_exchange_needs_a_scope_with_a_key(broker, issuer):
    token = issuer.token(*EVERYTHING, "read:*/amq.topic/eu.*", "write:*/amq.topic/eu.*")
    ch = broker.log_in(token)
    queue = ch.bind(ch.queue(), "amq.topic", "eu.#")
    for forbidden in (
        lambda: broker.log_in(token).bind(queue, "amq.topic", "#"),
        lambda: broker.log_in(token).publish("amq.topic", "eu.a", headers={"CC": ["us.a"]}),
        lambda: broker.log_in(issuer.token(*EVERYTHING)).publish("amq.topic", "eu.a"),
    ):
        with refused():
            forbidden()


def test_keycloaks_permissions_count_as_scopes(broker, issuer):
    permissions = [{"scopes": [f"{AUDIENCE}.{scope}"]} for scope in SCOPES]
    assert broker.admits(issuer.token(scope=None, authorization={"permissions": permissions}))


def test_a_namesake_has_nothing_of_the_stored_user(broker, issuer):
    assert broker.http("PUT", "users/carol", {"password": "p", "tags": "administrator,impersonator"}).ok
    assert broker.http("PUT", "permissions/%2F/carol", ALL).ok
    assert broker.http("PUT", "user-limits/carol/max-connections", {"value": 1}).ok
    assert broker.http("PUT", "user-limits/carol/max-channels", {"value": 1}).ok
    token = issuer.token("tag:policymaker", "write:*/*", sub="carol")
    holder, stored = broker.log_in(token), broker.log_in("p", "carol")

    def call(method, route, body=None):
        return broker.http(method, route, body, token)

    assert [call("GET", it).status_code for it in ("users", "user-limits/carol")] == [401, 401]
    assert call("GET", "user-limits").json() == []
    assert [it["peer_port"] for it in call("GET", "connections").json()] == [holder.connection.socket.getsockname()[1]]
    assert call("PUT", "queues/%2F/carols", {}).status_code == 401
    with refused(406):
        broker.log_in(token).publish("amq.direct", "k", user_id="guest")
    with refused():
        broker.log_in(token).bind(stored.queue(), "amq.leveret.restore")
    assert call("DELETE", "connections/username/carol").ok
    with refused(320):
        holder.connection.wait_for_close()
    stored.sync()

    holder = broker.log_in(token)
    assert broker.http("DELETE", "users/carol").ok
    assert holder.connection.channel(confirm=True).publish("amq.direct", "k")


def test_no_route_takes_a_namesake_for_the_stored_administrator(start, own_issuer):
    broker = start()
    assert broker.http("PUT", "vhosts/private", {}).ok
    stored = broker.log_in("guest", "guest", vhost="private")
    stored.put(stored.queue(name="s", durable=True), "kept")
    [channel] = broker.http("GET", "channels").json()
    parts = {"vhost": "private", "user": "guest", "channel": channel["name"]}
    parts["connection"] = channel["connection_details"]["name"]
    before = broker.http("GET", "definitions").json()
    untagged = own_issuer.token(*EVERYTHING, sub="guest")
    stranger = own_issuer.token("tag:policymaker", "configure:%2F/*", "write:%2F/*", "read:%2F/*", sub="guest")
    for method, route in ROUTES:
        path = re.sub(r":(\w+)", lambda part: quote(parts.get(part[1], "s")), route)
        assert broker.http(method, path, {}, untagged).status_code == 401, (method, route)
        response = broker.http(method, path, {}, stranger)
        may_be_its_own = route == "connections/username/:user"
        if re.search(r":(vhost|connection|channel|user)\b", route) or method != "GET":
            assert response.status_code == 401 or may_be_its_own, (method, route)
        assert not response.ok or "private" not in response.text, (method, route)
    assert broker.http("GET", "definitions").json() == before
    assert stored.take("s").text == "kept"


def test_the_log_tells_a_namesake_from_the_stored_user(start, own_issuer):
    broker, token = start(), own_issuer.token(*SCOPES, sub="guest")
    for password, who in ("guest", 'user="guest" '), (token, 'user="guest" by_token=true '):
        ch = broker.log_in(password, "guest")
        assert who + "from=" in broker.logged("connection opened")
        ch.call("queue.purge", queue=ch.queue(name="q", durable=True))
        assert who + 'via="amqp"' in broker.logged("queue.purged")
        assert broker.http("DELETE", "queues/%2F/q", auth=("guest", password)).ok
        assert who + 'via="http"' in broker.logged("queue.deleted")


@pytest.mark.parametrize("name", ["guest", "nobody"])
def test_migrating_with_a_token_grants_nothing_to_the_name_beside_it(start, own_issuer, tmp_path, name):
    new, uri = start(), "amqp:///shop"
    shovel = {"src-uri": uri, "src-queue": "in", "dest-uri": uri, "dest-queue": "out"}
    with sites(tmp_path) as start_site:
        old = start_site("old")
        old.vhost("shop")
        old.api("PUT", "parameters/shovel/shop/s", {"value": shovel})
        old.api("DELETE", "permissions/shop/guest")
        env = {"LEVERET_USER": name, "LEVERET_PASSWORD": own_issuer.token("tag:administrator")}
        result = new.attempt("migrate", "--from", f"http://guest:guest@{old.http_address}", env=env)
    assert result.returncode == 0, result.stderr
    assert new.http("GET", "vhosts/shop/permissions").json() == []
    eventually(lambda: [it["state"] for it in new.http("GET", "shovels").json()], ["running"])


def test_the_impersonator_tag(broker, issuer):
    assert broker.log_in(issuer.token("write:*/*", "tag:impersonator")).publish("amq.direct", "k", user_id="guest")


def test_a_new_vhost_grants_nothing_and_its_limit_holds(broker, issuer):
    token = issuer.token("tag:administrator", "read:small/*", sub="guest")
    assert broker.http("PUT", "vhosts/small", {}, token).status_code == 201
    assert broker.http("GET", "vhosts/small/permissions").json() == []
    assert broker.http("PUT", "vhost-limits/small/max-connections", {"value": 1}).ok
    ch = broker.log_in(token, vhost="small")
    with refused(530):
        broker.log_in(token, vhost="small")
    assert broker.http("DELETE", "vhosts/small").ok
    with refused(320):
        ch.connection.wait_for_close()


def test_only_an_administrators_token_makes_a_link(broker, issuer):
    ch, route = broker.log_in("guest", "guest"), "parameters/shovel/%2F/by-token"
    source, destination = ch.queue(durable=True), ch.queue(durable=True)
    shovel = {"value": {"src-uri": "amqp://", "src-queue": source, "dest-uri": "amqp://", "dest-queue": destination}}
    policymaker = issuer.token("tag:policymaker", *EVERYTHING, sub="guest")
    assert "'administrator' tag" in broker.http("PUT", route, shovel, policymaker).json()["reason"]
    assert broker.http("PUT", route, shovel, issuer.token("tag:administrator", *EVERYTHING)).status_code == 201
    ch.put(source, "m")
    assert ch.take(destination).text == "m"
    imported = {"vhost": "/", "component": "shovel", "name": "by-token", "value": shovel["value"]}
    assert broker.http("DELETE", route).ok
    assert broker.http("POST", "definitions", {"parameters": [imported]}, issuer.token("tag:administrator")).ok
    ch.put(source, "n")
    while ch.take(destination).text != "n":
        pass  # the first link may have ended before its ack
    assert broker.http("PUT", route, shovel).ok
    assert broker.http("GET", route, token=policymaker).status_code == 404
    assert broker.http("DELETE", route).ok


def test_an_import_with_a_token_starts_a_paused_link(start, own_issuer, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "data/broker-inert-links", tmp_path / "data")
    broker = start()
    assert [shovel["state"] for shovel in broker.http("GET", "shovels").json()] == ["paused"]
    file = {"parameters": [broker.http("GET", "parameters/shovel/%2F/s").json()]}
    report = broker.http("POST", "definitions?report=true", file, own_issuer.token("tag:administrator")).json()
    assert report["warnings"] == []
    assert broker.log_in("guest", "guest").take("out").text == "kept"


def test_other_nodes_go_by_the_tokens_rights(tmp_path, issuer):
    with Cluster(tmp_path, "ab", config=issuer.config()) as cluster:
        a, b = cluster.start()
        a.connect()
        channel = a.channel(("", issuer.token(*EVERYTHING, sub="guest")))
        for queue in "theirs", "mine", "mine-too":
            channel.queue_declare(queue, durable=True)
            channel.basic_publish("", queue, b"m")
        namesake = bearer(issuer.token("tag:management", sub="guest"))
        eventually(lambda: (len(b.get("connections")), len(b.get("connections", **namesake))), (2, 1))
        assert b.get("queues", **namesake) == []

        holder = bearer(issuer.token("tag:management", "read:*/mine*", "write:*/amq.default"))
        moves = [
            b.call("POST", f"queues/%2F/{it}/move", {"destination": "mine-too"}, **holder) for it in ("theirs", "mine")
        ]
        assert (moves[0].status_code, moves[1].json()["count"]) == (401, 1)
        assert b.channel(("", issuer.token("read:*/*"))).basic_get("theirs")[2] == b"m"
