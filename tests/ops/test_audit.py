"""The audit trail: who did what, by every way of doing it."""

import json
import os
import re
import subprocess
from urllib.parse import quote

import pika
import pytest
import requests

from audit_trail import CHANGING_ROUTES, JSON_LOG, ROUTES_OF_CLUSTERS, fill_route, has, only
from pairs import EVERYTHING, STREAM, eventually, fill
from running import PATIENCE, broker_flags, environment, refusal

SECRET = "s3cret-do-not-log"
NOT_AUDITED = {
    # Applications do these all the time, and none loses a message.
    "PUT exchanges/:vhost/:exchange",
    "PUT queues/:vhost/:queue",
    "POST bindings/:vhost/e/:exchange/:kind/:destination",
    "DELETE bindings/:vhost/e/:exchange/:kind/:destination/:key",
    "POST exchanges/:vhost/:exchange/publish",
    # These change nothing.
    "POST exchanges/:vhost/:exchange/explain",
    "POST queues/:vhost/:queue/find",
    "POST definitions-dry-run",
    "POST definitions-dry-run/:vhost",
    "PUT feature-flags/:name/enable",
}


def audited(site):
    """The audit lines since the last call. An export marks their end."""
    site.get("definitions")
    lines = []
    while not has(line := json.loads(site.broker.log.get(timeout=PATIENCE)), audit="definitions.exported"):
        assert SECRET not in json.dumps(line)
        lines += [line] if "audit" in line else []
    return lines


def events(lines):
    return [line["audit"] for line in lines]


@pytest.fixture
def site(start_site):
    site = start_site("site", JSON_LOG)
    audited(site)
    return site


def test_every_changing_route_says_who_did_what(site):
    root, walked = site.user("root", "administrator", password=SECRET), set()

    def walk(route, parts, body, event, **fields):
        audited(site)
        site.api(*fill_route(route, *parts), body, auth=root)
        only(audited(site), event, user="root", via="http", **{"from": "127.0.0.1"}, **fields)
        walked.add(route)

    shop, alice = {"vhost": "shop"}, {"target_user": "alice"}
    walk("PUT vhosts/:name", ["shop"], {}, "vhost.created", **shop)
    walk("POST vhosts/:vhost/deletion/protection", ["shop"], None, "vhost.changed", protected=True)
    walk("DELETE vhosts/:vhost/deletion/protection", ["shop"], None, "vhost.changed", changed="protection")
    walk("PUT vhosts/:name", ["shop"], {"tracing": True}, "vhost.changed", changed="tracing", firehose=True)
    walk("POST trace/:vhost", ["shop"], {"match": [f"body={SECRET}"], "seconds": 1}, "trace.started", **shop, seconds=1)
    walk("PUT vhost-limits/:vhost/:name", ["shop", "max-queues"], {"value": 9}, "vhost.changed", max_queues=9)
    walk("DELETE vhost-limits/:vhost/:name", ["shop", "max-queues"], None, "vhost.changed", changed="limits")
    admin = {"password": SECRET, "tags": "administrator"}
    walk("PUT users/:user", ["alice"], admin, "user.created", **alice, tags="administrator")
    walk("PUT users/:user", ["alice"], admin | {"tags": ""}, "user.changed", changed="password,tags")
    walk("PUT user-limits/:user/:name", ["alice", "max-channels"], {"value": 2}, "user.changed", max_channels=2)
    walk("DELETE user-limits/:user/:name", ["alice", "max-channels"], None, "user.changed", **alice)
    both = ["shop", "alice"]
    walk("PUT permissions/:name/:user", both, EVERYTHING, "permission.set", **shop, **alice, **EVERYTHING)
    walk("DELETE permissions/:vhost/:user", both, None, "permission.deleted", **shop, **alice)
    topic = {"exchange": "amq.topic", "write": "^a", "read": "^b"}
    for route, parts in [(":vhost/:user", both), (":vhost/:user/:exchange", [*both, "amq.topic"])]:
        walk("PUT topic-permissions/:name/:user", both, topic, "topic_permission.set", **topic)
        walk(f"DELETE topic-permissions/{route}", parts, None, "topic_permission.deleted", **alice)
    policy = {"pattern": "^none$", "definition": {"max-length": 5}, "apply-to": "queues"}
    for route, kind in [("policies", "policy"), ("operator-policies", "operator_policy")]:
        walk(f"PUT {route}/:vhost/:name", ["shop", "p"], policy, f"{kind}.set", policy="p", definition="max-length: 5")
        walk(f"DELETE {route}/:vhost/:name", ["shop", "p"], None, f"{kind}.deleted", **shop, policy="p")
    walk("PUT cluster-name", [], {"name": "east"}, "parameter.set", parameter="cluster_name")
    walk("PUT global-parameters/:name", ["g"], {"value": SECRET}, "parameter.set", parameter="g")
    walk("DELETE global-parameters/:name", ["g"], None, "parameter.deleted", parameter="g")

    uri = f"amqp://root:{SECRET}@{site.address}"
    shovel, link = {"src-uri": uri, "src-queue": "in", "dest-uri": uri, "dest-queue": "out"}, {"vhost": "/"}
    put = "PUT parameters/:component/:vhost/:name"
    walk(put, ["shovel", "/", "s"], {"value": shovel}, "parameter.set", **link, component="shovel", parameter="s")
    site.shovel_is("running")
    walk("DELETE shovels/vhost/:vhost/:name/restart", ["/", "s"], None, "link.restarted", **link, link="s")
    walk("DELETE shovels/vhost/:vhost/:name", ["/", "s"], None, "parameter.deleted", parameter="s")
    upstream = ["federation-upstream", "/", "up"]
    walk(put, upstream, {"value": {"uri": uri, "queue": "out"}}, "parameter.set", parameter="up")
    site.api("PUT", "policies/%2F/f", {"pattern": "^in$", "definition": {"federation-upstream": "up"}})
    [federation] = eventually(lambda: site.get("federation-links"))
    restart = "DELETE federation-links/vhost/:vhost/:id/:node/restart"
    walk(restart, ["/", federation["id"], "any"], None, "link.restarted", link=federation["id"])
    walk("DELETE parameters/:component/:vhost/:name", upstream, None, "parameter.deleted", parameter="up")

    orders, q = ["/", fill(site.ch, "orders", ["one", "two", "three", SECRET, "five"])], {"queue": "orders"}
    fill(site.ch, "later")
    queues = "queues/:vhost/:queue"
    take = {"count": 1, "ackmode": "ack_requeue_false", "encoding": "auto"}
    walk(f"POST {queues}/get", orders, take, "messages.taken", **q, messages=1)
    move = {"destination": "later", "match": ["body=two"]}
    walk(f"POST {queues}/move", orders, move, "messages.moved", **q, destination="later", messages=1)
    walk(f"POST {queues}/discard", orders, {"match": [f"body={SECRET}"]}, "messages.discarded", **q, messages=1)
    walk(f"POST {queues}/redrive", orders, {}, "messages.redriven", **q, messages=0)
    walk(f"DELETE {queues}/contents", orders, None, "queue.purged", **q, vhost="/", messages=2)
    walk(f"DELETE {queues}", ["/", "later"], None, "queue.deleted", queue="later", messages=1)
    site.api("PUT", "exchanges/%2F/x", {"type": "fanout", "durable": True})
    walk("DELETE exchanges/:vhost/:exchange", ["/", "x"], None, "exchange.deleted", exchange="x")

    fill(site.ch, "stream", ["m"], STREAM)
    reader = site.broker.connect().channel()
    reader.basic_qos(prefetch_count=1)
    named = {"x-stream-offset": "first", "x-stream-consumer-name": "billing"}
    delivered = []
    reader.basic_consume("stream", lambda *it: delivered.append(it[1]), arguments=named)
    eventually(lambda: reader.connection.process_data_events() or delivered)
    reader.basic_ack(delivered[0].delivery_tag)
    reader.connection.close()
    eventually(lambda: [it for it in site.get("queues/%2F/stream/offsets") if not it["consumers"]])
    offset = ["/", "stream", "billing"]
    walk(f"DELETE {queues}/offsets/:name", offset, None, "offset.deleted", queue="stream", offset_name="billing")

    [name] = eventually(lambda: [it["name"] for it in site.get("connections/username/guest")][:1])
    walk("DELETE connections/:connection", [quote(name)], None, "connection.close_requested", connection=name)
    walk("DELETE connections/username/:user", ["alice"], None, "connection.close_requested", **alice)
    walk("PUT log-level", [], {"level": "info"}, "log_level.changed", new_level="info")
    bob = {"users": [{"name": "bob", "password": SECRET, "tags": ""}]}
    walk("POST definitions", [], bob, "definitions.imported", entries=1)
    walk("POST definitions/:vhost", ["shop"], {"queues": []}, "definitions.imported", **shop)
    walk("POST users/bulk-delete", [], {"users": ["bob"]}, "user.deleted", target_user="bob")
    walk("DELETE users/:user", ["alice"], None, "user.deleted", **alice)
    walk("DELETE vhosts/:vhost", ["shop"], None, "vhost.deleted", **shop)

    assert CHANGING_ROUTES - NOT_AUDITED - ROUTES_OF_CLUSTERS == walked


def test_what_is_refused_or_only_declared_leaves_no_line(site):
    assert site.call("PUT", "permissions/%2F/nobody", EVERYTHING).status_code == 400
    assert site.call("DELETE", "queues/%2F/none").status_code == 404
    assert site.call("POST", "definitions", {"users": [{"name": "a", "tags": ""}, {"name": 7}]}).status_code == 400
    site.ch.bind(fill(site.ch, "durable"), "amq.fanout")
    site.ch.call("queue.delete", queue=site.ch.queue(None, "transient"))
    assert audited(site) == []


def test_an_import_logs_what_it_changes_and_a_vhost_what_goes_with_it(site):
    hashed = site.get(f"auth/hash_password/{SECRET}")["ok"]
    file = {
        "vhosts": [{"name": "shop"}],
        "users": [{"name": "alice", "password_hash": hashed, "tags": "management"}],
        "permissions": [{"vhost": "shop", "user": "alice"} | EVERYTHING],
        "policies": [{"vhost": "shop", "name": "cap", "pattern": ".", "definition": {"max-length": 1}}],
        "queues": [{"vhost": "shop", "name": "orders", "durable": True}],
    }
    site.api("POST", "definitions", file)
    lines = audited(site)
    assert events(lines) == ["vhost.created", "user.created", "permission.set", "policy.set", "definitions.imported"]
    assert all(has(line, user="guest", cause="import") for line in lines[:-1]) and hashed not in json.dumps(lines)

    file["users"][0]["tags"] = "administrator"
    site.api("POST", "definitions", file)
    changed, _ = audited(site)
    assert has(changed, audit="user.changed", target_user="alice", changed="tags", tags="administrator")

    site.broker.admin("remove", "vhost", "shop")
    lines = audited(site)
    assert events(lines) == ["permission.deleted", "queue.deleted", "policy.deleted", "vhost.deleted"]
    assert all(has(line, user="guest", vhost="shop") for line in lines)


def test_a_client_purges_and_deletes(site):
    login = site.user("alice")
    fill(site.ch, "orders", ["one", "two"])
    audited(site)
    channel = site.broker.connect(*login).channel()
    channel.queue_purge("orders")
    channel.queue_delete("orders")
    channel.exchange_declare("x", durable=True)
    channel.exchange_delete("x")
    purged, deleted, exchange = lines = audited(site)
    assert has(purged, audit="queue.purged", queue="orders", messages=2)
    assert has(deleted, audit="queue.deleted", queue="orders", messages=0)
    assert has(exchange, audit="exchange.deleted", exchange="x")
    assert all(has(line, user="alice", via="amqp", vhost="/", **{"from": "127.0.0.1"}) for line in lines)


def test_a_client_that_hangs_up_at_once_is_logged_all_the_same(site):
    channel = site.channel()
    channel.send("queue.delete", queue=fill(site.ch, "orders"), no_wait=True)
    channel.connection.drop()
    assert has(json.loads(site.broker.logged("queue.deleted")), user="guest", queue="orders")


def test_a_durable_queue_that_goes_by_itself(site):
    # With an argument, it could expire before its declare was answered.
    site.ch.queue(None, "idle", durable=True)
    site.api("PUT", "policies/%2F/p", {"pattern": "^idle$", "definition": {"expires": 1}})
    assert has(json.loads(site.broker.logged("queue.deleted")), queue="idle", via="broker", cause="expiry")
    site.ch.cancel(site.ch.consume(site.ch.queue(None, "brief", durable=True, auto_delete=True)))
    assert has(json.loads(site.broker.logged("queue.deleted")), queue="brief", cause="auto-delete")
    assert audited(site) == []


def test_the_console_and_a_backup(site, tmp_path):
    with requests.Session() as page:
        page.trust_env, page.headers["x-requested-with"] = False, "console"
        page.post(f"http://{site.http_address}/api/login", json={"username": "guest", "password": "guest"})
        assert page.put(f"http://{site.http_address}/api/vhosts/shop", json={}).ok
    only(audited(site), "vhost.created", user="guest", via="console")
    site.broker.admin("backup", tmp_path / "backup")
    only(audited(site), "backup.begun", user="guest")


def test_starts_and_stops(start, tmp_path):
    def run(end):
        broker = start(JSON_LOG + "definitions = 'first.json'\n", env={"LEVERET_DEFAULT_PASS": SECRET})
        channel = broker.connect(password=SECRET).channel()
        channel.confirm_delivery()
        channel.basic_publish("", "orders", "m", pika.BasicProperties(delivery_mode=2))
        end(broker)
        broker.stop()
        assert SECRET not in "".join(broker.log.queue)
        return [line for line in map(json.loads, broker.log.queue) if "audit" in line]

    def export_and_kill(broker):
        broker.admin("export", env={"LEVERET_PASSWORD": SECRET})
        # A kill loses the lines that the log's thread has yet to write.
        eventually(lambda: "definitions.exported" in "".join(broker.log.queue))
        broker.kill()

    (tmp_path / "first.json").write_text(json.dumps({"queues": [{"name": "orders", "durable": True}]}))
    first = run(lambda _: None)
    made = ["vhost.created", "user.created", "permission.set", "definitions.imported"]
    assert events(first) == ["broker.started", *made, "broker.stopping", "broker.stopped"]
    assert has(first[0], last_stop="none", queues=0) and has(first[2], target_user="guest", via="start")
    assert first[4]["file"] == str(tmp_path / "first.json")
    second = run(export_and_kill)
    assert has(second[0], last_stop="clean", vhosts=1, users=1, queues=1, messages=1)
    assert not {"user.created", "user.changed", "broker.stopped"} & set(events(second))
    assert has(run(lambda _: None)[0], last_stop="unclean", messages=2)
    assert has(run(lambda _: None)[0], last_stop="clean", messages=3)


@pytest.mark.parametrize("form", ["text", "json"])
def test_a_name_forges_neither_a_line_nor_a_field(start, form):
    broker, name = start(f"log.format = '{form}'"), 'é" user="root"\n2030-01-01T00:00:00Z  INFO forged\x1b[2J\u202e'
    broker.admin("add", "vhost", name)
    broker.logged("permission.set")
    line = broker.logged("vhost.created")
    assert "forged" in line and line[:-1].isprintable()
    if form == "json":
        assert has(json.loads(line), vhost=name, user="guest")
    else:
        assert re.findall(r'(\w+)=(?:"(?:\\.|[^"\\])*"|\w+)', line) == [
            "audit",
            "user",
            "via",
            "from",
            "vhost",
            "protected",
            "firehose",
        ]


def test_the_level_changes_while_it_runs_and_says_what_it_hid(site):
    assert site.broker.admin("log-level") == "info\n"
    assert "'level' must be" in refusal(site.broker.attempt("log-level", "loud"))
    for level in ("warn", "off"):
        assert json.loads(site.broker.admin("log-level", level, "--json"))["level"] == level
        site.user("alice")
    assert site.broker.admin("log-level", "debug") == ""
    changes = [(it["user"], it["old_level"], it["new_level"], it["audit_lines_left_out"]) for it in audited(site)]
    assert changes == [("guest", "info", "warn", 0), ("guest", "warn", "off", 2), ("guest", "off", "debug", 2)]


@pytest.fixture
def unread(tmp_path):
    """A broker whose log nobody reads, and a function that calls its API."""
    command = [os.environ["LEVERET_BIN"], *broker_flags(tmp_path, JSON_LOG)]
    with (
        subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process,
        requests.Session() as http,
    ):
        http.trust_env, http.auth = False, ("guest", "guest")
        url = re.search(r"http://\S+", process.stdout.read1().decode())[0]

        def call(method, route, body=None):
            response = http.request(method, f"{url}/{route}", json=body, timeout=PATIENCE)
            assert response.ok, response.text
            return response

        yield process, call
        process.kill()


def add_users(call, count, tag="management"):
    call("POST", "api/definitions", {"users": [{"name": f"u{n}", "tags": [tag]} for n in range(count)]})


def test_a_stuck_log_holds_up_nobody_and_every_audit_line_is_written_or_counted(unread):
    process, call = unread
    add_users(call, 300, "t" * 65536)
    call("PUT", "api/vhosts/late", {})
    dropped = int(re.search(r'lines_dropped_total{kind="audit"} (\d+)', call("GET", "metrics").text)[1])
    written, counted = 0, 0
    # If the log's thread is late, it counts some drops before it gets stuck, and the rest in a second line.
    while counted < dropped:
        line = json.loads(process.stderr.readline())
        written += "audit" in line
        counted += line["count"] if has(line, kind="audit") else 0
    # The start has four, and then come the users, the import, the vhost and its permission.
    assert counted == dropped == 4 + 300 + 3 - written > 0


def test_a_stop_saves_the_audit_lines_that_the_log_would_not_take(unread, start, tmp_path):
    process, call = unread
    add_users(call, 2000)
    process.terminate()
    assert process.wait(PATIENCE) == 0
    written = process.stderr.read().decode().rpartition("\n")[0] + "\n"
    lines = [json.loads(line) for line in (written + (tmp_path / "data/unwritten.log").read_text()).splitlines()]
    assert len({line["target_user"] for line in lines if has(line, audit="user.created", cause="import")}) == 2000
    assert lines[-1]["audit"] == "broker.stopped"
    assert "unwritten.log" in start().logged("an earlier stop")
