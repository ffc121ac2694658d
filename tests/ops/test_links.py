"""Shovels, federation and events, where Leveret promises more than the conformance suite can ask of RabbitMQ."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pika
import pytest

from delays import Delays
from pairs import QUORUM, STREAM, eventually, fill, numbered, take_all
from running import refusal
from wire import ChannelClosed, texts

QUEUES = {"src-queue": "in", "dest-queue": "out"}
FULL = {"x-max-length": 3, "x-overflow": "reject-publish"}


def total(site, queue):
    return site.get(f"queues/%2F/{queue}")["messages"]


def test_an_unroutable_message_waits_for_its_queue_and_holds_up_no_other(here):
    ch = here.ch
    ch.bind(fill(ch, "out"), ch.exchange("headers", name="x"), "", {"x-match": "all", "to": "out"})
    # Only their headers tell which of them has been returned.
    for to in ("out", "later", "out"):
        fill(ch, "in", ["same"], QUORUM | {"x-delivery-limit": 1}, headers={"to": to})
    here.shovel({"src-queue": "in", "dest-exchange": "x"})
    eventually(lambda: here.shovel_is("blocked", "no queue")["forwarded"] == 2 and total(here, "in") == 1)
    ch.bind(fill(ch, "later"), "x", "", {"x-match": "all", "to": "later"})
    assert ch.take("later").headers["to"] == "later"
    assert (here.shovel_is("running")["forwarded"], ch.depth("out"), ch.depth("later")) == (3, 2, 0)


def test_a_move_to_a_full_queue_says_so_backs_off_and_ends_only_when_all_has_arrived(here):
    fill(here.ch, "in", numbered(10), QUORUM | {"x-delivery-limit": 1})
    fill(here.ch, "out", arguments=FULL)
    here.shovel(QUEUES | {"src-delete-after": "queue-length"})
    eventually(lambda: here.shovel_is("blocked", "refuses")["remaining"] == 7 and total(here, "in") == 7)
    assert here.shovel_is("blocked")["forwarded"] == 3
    [link] = [it for it in here.get("channels") if it["confirm"] and it["name"].startswith("link")]
    assert link["message_stats"]["publish"] < 100
    here.ch.consume("out", no_ack=True)
    assert sorted(texts(here.ch.deliveries(10))) == numbered(10)
    eventually(lambda: here.get("parameters/shovel") == [])


@pytest.mark.parametrize("change", [{}, {"src-prefetch-count": 5}], ids=["equal", "changed"])
def test_a_shovel_that_finishes_does_not_delete_the_one_that_is_being_put_in_its_place(start_site, tmp_path, change):
    delays = Delays(tmp_path)
    site = start_site("site", env=delays.env)
    value = QUEUES | {"src-uri": "amqp://", "dest-uri": "amqp://", "src-delete-after": 1}
    # Transient queues work without the disk.
    for queue in QUEUES.values():
        site.ch.queue(name=queue)
    site.shovel(value)
    site.shovel_is("running")
    with ThreadPoolExecutor() as pool, delays.holding_syncs() as is_sync_held:
        put = pool.submit(
            site.broker.admin, "add", "shovel", "s", json.dumps({"reconnect-delay": 0.1} | value | change)
        )
        eventually(is_sync_held)
        site.ch.put("in", "first")
        eventually(lambda: len(site.get("connections")) == 1)
    put.result()
    # This change of definitions comes behind the first shovel's deletion.
    fill(site.ch, "later")
    assert len(site.get("parameters/shovel")) == 1
    site.ch.put("in", "second")
    eventually(lambda: site.get("parameters/shovel") == [])
    assert site.ch.drain("out") == ["first", "second"]


def test_a_destination_that_keeps_failing_uses_up_no_deliveries_of_the_source(here):
    here.ch.bind(fill(here.ch, "in", arguments=QUORUM | {"x-delivery-limit": 0}), "amq.fanout")
    here.ch.publish("amq.fanout", "k", "m")
    here.user("far", write="^$", vhost="%2F")
    here.shovel({"src-queue": "in", "dest-uri": f"amqp://far:sesame@{here.address}", "dest-queue": "out"})
    here.shovel_is("terminated", "write access")
    eventually(lambda: here.get("overview")["churn_rates"]["connection_closed"] >= 3)
    here.user("far")
    assert here.ch.take("out").text == "m"


def test_a_destination_with_an_alarm_blocks_the_shovel_until_that_is_over(here, there):
    fill(here.ch, "in", numbered(10))
    fill(there.ch, "out")
    there.config = "disk_free_limit = 1_000_000_000_000_000"
    there.crash()
    here.shovel(QUEUES | {"dest-uri": there.uri})
    assert here.shovel_is("blocked", "disk")["forwarded"] == 0
    there.config = ""
    there.crash()
    assert texts(there.ch.take("out") for _ in range(10)) == numbered(10)
    here.shovel_is("running")


def test_a_deleted_destination_queue_is_declared_again(here):
    here.shovel(QUEUES | {"dest-queue-args": {"x-max-length": 9}})
    here.shovel_is("running")
    here.ch.call("queue.delete", queue="out")
    here.ch.put("in", "m")
    eventually(lambda: here.call("GET", "queues/%2F/out").json().get("messages") == 1)


def test_an_exchange_source_keeps_its_messages_while_the_shovel_is_down(here, there):
    here.shovel({"src-uri": there.uri, "src-exchange": "amq.fanout", "dest-queue": "out"})
    here.shovel_is("running")
    here.stop()
    there.ch.publish("amq.fanout", "", "meanwhile")
    here.start()
    assert here.ch.take("out").text == "meanwhile"


def test_a_shovel_copies_a_stream_and_resumes_at_its_stored_offset(here, there):
    fill(there.ch, "in", numbered(30), STREAM)
    fill(here.ch, "out", ["own"], STREAM)
    named = {"x-stream-offset": "first", "x-stream-consumer-name": "copy"}
    here.shovel(QUEUES | {"src-uri": there.uri, "src-consumer-args": named, "src-prefetch-count": 7})
    eventually(lambda: [it["next_offset"] for it in there.get("queues/%2F/in/offsets")] == [30])
    here.stop()
    there.ch.put("in", "meanwhile")
    here.start()
    here.ch.qos(100)
    here.ch.consume("out", arguments={"x-stream-offset": "first"})
    copies = here.ch.deliveries(32)
    assert texts(copies) == ["own", *numbered(30), "meanwhile"]
    assert [copy.headers["x-stream-offset"] for copy in copies] == list(range(32))
    assert total(there, "in") == 31


def test_a_shovel_leaves_a_message_in_a_delayed_exchange_once(here, there):
    delayed = there.ch.exchange("x-delayed-message", {"x-delayed-type": "fanout"}, name="x")
    there.ch.bind(fill(there.ch, "out"), delayed)
    for delay in (3_600_000, 50, 0):
        fill(here.ch, "in", [str(delay)], headers={"x-delay": delay})
    here.shovel({"src-queue": "in", "dest-uri": there.uri, "dest-exchange": "x"})
    assert sorted(there.ch.take("out").text for _ in range(2)) == ["0", "50"]
    eventually(lambda: here.shovel_is("running")["forwarded"] == 3 and total(here, "in") == 0)
    # The exchange lets go of a message only once its queue has stored it, and a get can come before that.
    eventually(lambda: there.get("exchanges/%2F/x/peek")["total"] == 1)
    assert there.ch.depth("out") == 0


def test_reasons_name_the_cause_and_no_password_reaches_a_list_an_error_or_the_log(here):
    here.user("far", password="open-sesame")
    for uri, reason in [
        (f"amqp://far:wrong-sesame@{here.address}", "the password of user 'far' was refused"),
        (f"amqp://far:open-sesame@{here.address}/lost", "vhost lost not found"),
    ]:
        here.shovel(QUEUES | {"dest-uri": uri})
        here.shovel_is("terminated", reason)
    here.api("PUT", "parameters/federation-upstream/%2F/up", {"value": {"uri": [uri]}})
    here.broker.admin("add", "policy", "p", "^amq.topic$", '{"federation-upstream": "up"}')
    assert "vhost lost not found" in eventually(lambda: here.get("federation-links/state/down"))[0]["error"]
    shown = [here.broker.admin("list", kind) for kind in ("shovels", "federation-links", "parameters")]
    shown += [json.dumps(here.get(route)) for route in ("parameters", "shovels/vhost/%2F/s", "connections")]
    for bad in ({"dest-uri": "amqp://far:open/sesame@h"}, {"dest-uri": "far:sesame@h"}, {"ack-mode": uri}, {uri: 1}):
        value = json.dumps({"src-uri": uri, "dest-uri": uri, **QUEUES, **bad})
        shown.append(refusal(here.broker.attempt("add", "shovel", "bad", stdin=value)))
    assert "a link is down" in (log := here.log())
    assert [text for text in [*shown, log] if "sesame" in text] == []


def test_who_may_make_a_link_and_whose_rights_it_has(here):
    fill(here.ch, "secret", ["m"])
    fill(here.ch, "own-in", ["own"])
    value = {"src-uri": "amqp://", "dest-uri": "amqp://", "src-queue": "secret", "dest-queue": "own-out"}
    for tag in ("management", "monitoring"):
        assert here.call("PUT", "parameters/shovel/%2F/s", {"value": value}, here.user(tag, tag)).status_code == 401
    maker = here.user("maker", "policymaker", configure="^own", read="^own", write="^own|amq.default")
    here.shovel(value, auth=maker)
    here.shovel_is("terminated", "refused for user 'maker'")
    assert here.ch.depth("secret") == 1

    here.shovel(value | {"src-queue": "own-in"}, auth=maker)
    assert here.ch.take("own-out").text == "own"
    # A get can come before the confirm, which the failure below would then cut off.
    eventually(lambda: total(here, "own-in") == 0)
    here.ch.put("own-in", "forged", user_id="guest")
    here.shovel_is("terminated", "user_id")
    here.api("DELETE", "users/maker")
    here.shovel_is("terminated", "its creator 'maker' cannot log in")
    assert (total(here, "own-in"), total(here, "own-out")) == (1, 0)


def shovel_entry(vhost, **keys):
    value = {"src-uri": f"amqp:///{vhost}", "dest-uri": f"amqp:///{vhost}", "reconnect-delay": 0.1, **QUEUES, **keys}
    return {"vhost": vhost, "component": "shovel", "name": "s", "value": value}


def test_an_imported_link_has_the_rights_of_its_importer_and_keeps_them(here):
    ch = here.vhost("shop")
    fill(ch, "in", ["m"])
    file, importer = {"parameters": [shovel_entry("shop")]}, here.user("importer", "administrator")
    [warning] = here.api("POST", "definitions?report=true", file, auth=importer)["warnings"]
    assert "until they may connect to vhost 'shop'" in warning["message"]
    here.shovel_is("terminated", "refused for user 'importer'")
    here.user("importer", "administrator", "shop", read="^out$")
    here.api("POST", "definitions", here.get("definitions"))
    here.shovel_is("terminated", "read access to queue 'in'")
    assert ch.depth("in") == 1
    here.api("DELETE", "users/importer")
    here.api("POST", "definitions", file)
    assert ch.take("out").text == "m"


def test_an_importer_may_enter_the_new_vhosts_of_links(here):
    here.api("POST", "definitions", {"vhosts": [{"name": "a"}, {"name": "b"}], "parameters": [shovel_entry("a")]})
    here.shovel_is("running")
    assert [it["vhost"] for it in here.get("permissions")] == ["/", "a"]


def test_a_migrated_link_runs_in_a_vhost_where_the_login_had_no_permissions(here, there):
    there.user("clerk", "administrator")
    file = {"vhosts": [{"name": "shop"}], "parameters": [shovel_entry("shop")]}
    there.api("POST", "definitions", file, auth=("clerk", "sesame"))
    there.shovel_is("running")
    result = here.broker.attempt("migrate", "--from", f"http://guest:guest@{there.http_address}")
    assert result.returncode == 0 and "user 'guest' is given every permission in vhost 'shop'" in result.stderr
    here.shovel_is("running")
    assert here.get("permissions/shop/guest")["read"] == ".*"


def test_an_administrators_shovel_keeps_the_user_id(here):
    here.user("clerk")
    fill(here.channel(login="clerk:sesame"), "in", ["m"], user_id="clerk")
    here.broker.admin("add", "shovel", "s", json.dumps(QUEUES | {"src-uri": "amqp://", "dest-uri": "amqp://"}))
    here.shovel_is("running")
    assert here.ch.take("out").properties["user_id"] == "clerk"
    here.broker.admin("restart", "shovel", "s")
    here.broker.admin("remove", "shovel", "s")
    eventually(lambda: here.ch.consumers("in") == 0)


def test_only_an_administrator_restores_messages(here):
    here.user("clerk", "policymaker,impersonator")
    with pytest.raises(ChannelClosed, match="administrator"):
        here.channel(login="clerk:sesame").bind(fill(here.ch, "q"), "amq.leveret.restore")


def test_parameters_from_before_links_stay_paused_until_they_are_put_or_imported(start_site, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "data/broker-inert-links", tmp_path / "old/data")
    site = start_site("old")
    site.broker.logged("a link is paused")
    site.shovel_is("paused", "put or imported again")
    assert [link["status"] for link in site.get("federation-links")] == ["paused"]
    site.api("DELETE", "shovels/vhost/%2F/s/restart")
    (site.home / "links.json").write_text(json.dumps({"parameters": site.get("definitions")["parameters"]}))
    site.config = 'definitions = "links.json"'
    site.crash()
    site.shovel_is("paused")
    assert (site.ch.depth("in"), len(site.get("connections"))) == (1, 1)

    site.api("PUT", "parameters/shovel/%2F/s", site.get("parameters/shovel/%2F/s"))
    assert site.ch.take("out").text == "kept"
    assert [link["status"] for link in site.get("federation-links")] == ["paused"]
    site.api("POST", "definitions", site.get("definitions"))
    site.crash()
    eventually(lambda: [link["status"] for link in site.get("federation-links")] == ["running"])


def test_a_link_from_the_definitions_file_runs_without_http(start, tmp_path, there):
    value = {"src-uri": "amqp://", "dest-uri": there.uri, **QUEUES}
    parameters = [{"vhost": "/", "component": "shovel", "name": "s", "value": value}]
    (tmp_path / "links.json").write_text(json.dumps({"parameters": parameters, "queues": [{"name": "in"}]}))
    fill(there.ch, "out")
    with start('definitions = "links.json"\nhttp = "off"').connect() as connection:
        connection.channel().basic_publish("", "in", "m")
    assert there.ch.take("out").text == "m"


def test_the_thread_starts_with_the_first_link(here):
    assert here.get("shovels") == [] and not here.broker.threads("links")
    here.shovel(QUEUES)
    eventually(lambda: here.broker.threads("links"))


def test_tls_checks_the_certificate_unless_told_not_to(here, start_site, authority):
    files = f'certificate = "{authority.folder}/server.pem"\nkey = "{authority.folder}/server.key"'
    far = start_site("far", f'amqps = "127.0.0.1:0"\n[tls]\n{files}')
    uri = f"amqps://guest:guest@127.0.0.1:{far.broker.ports['amqps']}"
    fill(far.ch, "out")
    fill(here.ch, "in", ["x" * 300_000])
    here.shovel(QUEUES | {"dest-uri": uri})
    here.shovel_is("terminated", "TLS")
    here.shovel(QUEUES | {"dest-uri": f"{uri}?cacertfile={authority.path}"})
    assert far.ch.take("out").text == "x" * 300_000
    here.shovel(QUEUES | {"dest-uri": f"{uri}?verify=verify_none"})
    here.shovel_is("running")


@pytest.mark.parametrize("runner", ["source", "destination"])
@pytest.mark.parametrize("victim", ["source", "destination"])
def test_nothing_is_lost_when_either_end_is_killed(here, there, runner, victim):
    ends, bodies = {"source": here, "destination": there}, numbered(3000)
    fill(here.ch, "in", bodies)
    # The limit stops the transfer halfway, with messages under way.
    fill(there.ch, "out")
    there.broker.admin("add", "policy", "p", "out", '{"max-length": 1500, "overflow": "reject-publish"}')
    ends[runner].shovel(QUEUES | {"src-uri": here.uri, "dest-uri": there.uri})
    eventually(lambda: there.ch.depth("out") > 0)
    ends[victim].crash()
    there.broker.admin("remove", "policy", "p")
    eventually(lambda: total(here, "in") == 0)
    assert set(texts(take_all(there.ch, "out"))) == set(bodies)


def test_a_federated_queue_takes_only_what_its_consumers_can_and_names_the_upstreams_queue(here, there):
    fill(there.ch, "theirs", numbered(500))
    here.broker.admin("add", "upstream", "up", json.dumps({"uri": there.uri, "queue": "theirs", "prefetch-count": 5}))
    here.broker.admin("add", "policy", "p", "^q$", '{"federation-upstream": "up"}')
    here.ch.qos(1)
    here.ch.consume(fill(here.ch, "q"))
    assert here.ch.delivery().headers["x-received-from"][0]["queue"] == "theirs"
    eventually(lambda: there.ch.consumers("theirs") == 0)
    assert total(there, "theirs") > 400
    other = here.channel()
    other.consume("q", no_ack=True)
    assert texts(other.deliveries(499)) == numbered(500)[1:]


def test_clients_and_the_api_get_the_same_cluster_name(here):
    name = 'the "blue" one'
    here.api("PUT", "cluster-name", {"name": name})
    assert here.get("overview")["cluster_name"] == name
    with pika.BlockingConnection(pika.URLParameters(here.uri)) as connection:
        assert connection._impl.server_properties["cluster_name"] == name


def test_brokers_with_the_default_name_are_told_apart(start_site):
    """Each draws on the next, and the first on the last as well."""
    first, middle, last = chain = [start_site(name) for name in "abc"]
    for site, upstreams in (first, [middle, last]), (middle, [last]):
        for number, upstream in enumerate(upstreams):
            value = {"uri": upstream.uri, "max-hops": 2}
            site.api("PUT", f"parameters/federation-upstream/%2F/{number}", {"value": value})
    for site in chain:
        site.ch.bind(fill(site.ch, "out"), "amq.fanout")
        site.broker.admin("add", "policy", "p", "^amq.fanout$", '{"federation-upstream-set": "all"}')
    eventually(lambda: [it["status"] for site in chain for it in site.get("federation-links")] == ["running"] * 3)
    # A cluster's default name changes with its nodes, and a queue that had it would be replaced, with its messages.
    theirs = [queue["name"] for queue in last.get("queues") if queue["name"] != "out"]
    assert [bool(re.fullmatch(r"federation: amq.fanout -> leveret-[0-9a-f]{8}", name)) for name in theirs] == [True] * 2
    last.ch.publish("amq.fanout", "", "m")
    assert middle.ch.take("out").text == "m"
    assert sorted(len(first.ch.take("out").headers["x-received-from"]) for _ in range(2)) == [1, 2]


def test_events_that_rabbitmq_misses_or_repeats(start_site):
    site = start_site("events", "event_exchange = true")
    listener = site.channel()
    listener.consume(listener.queue(name="events"), no_ack=True)
    for key in ("connection.created", "consumer.deleted", "queue.purged", "queue.deleted", "exchange.created"):
        listener.bind("events", "amq.rabbitmq.event", key)

    def events_until_now():
        site.ch.exchange()
        return list(iter(lambda: (it := listener.delivery()).routing_key != "exchange.created" and it, False))

    # An event is published a moment after it happens, so those of the connections above may find the bindings.
    events_until_now()
    ch = site.channel()
    assert isinstance(listener.delivery().headers["client_properties"]["capabilities"], dict)
    ch.call("queue.purge", queue=fill(ch, "q", numbered(2)))
    site.api("DELETE", "queues/%2F/q/contents")
    ch.consume("q", "closed")
    ch.close()
    site.ch.consume("q", "orphaned")
    site.api("DELETE", "queues/%2F/q")
    site.ch.expect("basic.cancel")
    events = events_until_now()
    seen = [(it.routing_key, it.headers.get("consumer_tag", it.headers.get("messages", ""))) for it in events]
    expected = [("queue.purged", 2), ("queue.purged", 0), ("queue.deleted", "")]
    expected += [("consumer.deleted", "closed"), ("consumer.deleted", "orphaned")]
    assert sorted(seen) == sorted(expected)
    assert {it.headers["user_who_performed_action"] for it in events} == {"guest"}


def test_links_have_events_and_metrics(start_site):
    site = start_site("events", "event_exchange = true")
    for key in ("shovel.#", "federation.#"):
        site.ch.bind(fill(site.ch, "events"), "amq.rabbitmq.event", key)

    def next_event(*headers):
        event = site.ch.take("events")
        return event.routing_key, *(event.headers[name] for name in headers)

    fill(site.ch, "in", ["m"])
    site.shovel(QUEUES)
    assert [next_event("status") for _ in range(2)] == [("shovel.worker.status", it) for it in ("starting", "running")]
    site.api("PUT", "parameters/federation-upstream/%2F/up", {"value": {"uri": f"{site.uri}/lost"}})
    site.broker.admin("add", "policy", "p", "^amq.topic$", '{"federation-upstream": "up"}')
    assert [next_event("status") for _ in range(2)] == [("federation.link.status", it) for it in ("starting", "error")]
    eventually(lambda: site.get("shovels")[0]["forwarded"] == 1)
    page = site.http.get(f"http://{site.http_address}/metrics/per-object", auth=("guest", "guest"), timeout=60).text
    assert {
        'rabbitmq_shovel_dynamic{status="running"} 1',
        'rabbitmq_shovel_dynamic{status="terminated"} 0',
        'rabbitmq_federation_links{status="error"} 1',
        'leveret_link_forwarded_total{vhost="/",shovel="s"} 1',
        'leveret_link_running{vhost="/",exchange="amq.topic",upstream="up",source="amq.topic"} 0',
    } <= set(page.splitlines())
    site.broker.admin("remove", "shovel", "s")
    assert next_event("name") == ("shovel.worker.removed", "s")
    site.broker.admin("remove", "policy", "p")
    assert next_event("exchange", "upstream") == ("federation.link.removed", "amq.topic", "up")


def test_the_event_of_an_alarm_passes_that_alarm(start_site):
    site = start_site("events", "event_exchange = true")
    site.ch.bind(fill(site.ch, "events"), "amq.rabbitmq.event", "alarm.*")
    site.config += "\ndisk_free_limit = 1_000_000_000_000_000"
    site.crash()
    event = site.ch.take("events")
    assert (event.routing_key, event.headers["source"]) == ("alarm.set", "disk")


def test_the_event_exchange_is_off_by_default(here):
    assert here.call("GET", "exchanges/%2F/amq.rabbitmq.event").status_code == 404
