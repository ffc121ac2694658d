"""Explaining routes, recent drops, peeking, latency and history."""

import pytest

from mgmt import NUMBER, eventually, has, numbered

SUMMARY = {"count": int, **dict.fromkeys(("p50", "p90", "p99", "p999", "max"), NUMBER)}


def explain(vhost, exchange, key="", **headers):
    route = vhost.path("exchanges", exchange, "explain")
    return vhost.admin.post(route, {"routing_key": key, "headers": headers}).json()


def outcomes(explained):
    return [(exchange["name"], exchange["outcome"]) for exchange in explained["exchanges"]]


def peek(vhost, queue="q", **query):
    return vhost.admin.get(vhost.path("queues", queue, "peek"), **query)


def payloads(page):
    return [item["payload"] for item in page["items"]]


def test_explain_follows_exchanges_and_alternates_and_publishes_nothing(vhost):
    vhost.sink("stray")
    vhost.sink("audit")
    vhost.queue("orders")
    vhost.exchange("x", "topic", {"alternate-exchange": "stray"})
    vhost.bind("x", "orders", "*.order")
    vhost.bind("x", "orders", "us.refund")
    vhost.bind("x", "audit", "eu.#", to="e")

    explained = has(explain(vhost, "x", "eu.order"), {"routed": True, "queues": ["audit", "orders"], "reason": None})
    assert outcomes(explained) == [("x", "matched"), ("audit", "matched")]
    matches = {binding["routing_key"]: binding["matched"] for binding in explained["bindings"]}
    assert matches == {"*.order": True, "eu.#": True, "": True, "us.refund": False}
    assert outcomes(explain(vhost, "x", "typo")) == [("x", "alternate"), ("stray", "matched")]
    assert explain(vhost, "x", "typo", CC=["us.refund"])["queues"] == ["orders"]
    assert [vhost.depth(queue) for queue in ("orders", "audit", "stray")] == [0, 0, 0]


def test_explain_says_why_nothing_is_reached(vhost):
    vhost.queue("q")
    vhost.bind("amq.headers", "q", arguments={"colour": "red"})
    assert explain(vhost, "amq.headers", colour="red")["queues"] == ["q"]
    assert explain(vhost, "amq.default", "q")["bindings"][0]["destination"] == "q"
    for exchange, words in [("amq.headers", "does not match"), ("amq.topic", "no bindings"), ("amq.default", "'k'")]:
        assert words in has(explain(vhost, exchange, "k"), {"routed": False, "queues": []})["reason"]


def test_explain_agrees_with_a_hash_exchange(vhost):
    vhost.exchange("x", "x-consistent-hash")
    for queue in "abc":
        vhost.queue(queue)
        vhost.bind("x", queue, "1")
    for key in numbered(10):
        [binding] = [binding for binding in explain(vhost, "x", key)["bindings"] if binding["matched"]]
        vhost.send(key, key, exchange="x")
        assert vhost.drain(binding["destination"]) == [key]


def test_drops_name_the_key_the_reason_and_the_sender(admin, vhost, make_vhost, make_user):
    user = vhost.grant(make_user())
    vhost.queue("q", {"x-max-length": 0})
    vhost.open(user).basic_publish("amq.direct", "typo", "m")
    vhost.send("q", "m", app_id="billing")
    overflowed, unroutable = eventually(lambda: len(drops := admin.get(vhost.path("drops"))) == 2 and drops)
    has(overflowed, {"reason": "maxlen", "queue": "q", "sender": "billing", "timestamp": int})
    has(unroutable, {"reason": "unroutable", "exchange": "amq.direct", "routing_key": "typo", "queue": None})
    assert user.name in unroutable["sender"]
    assert make_vhost().grant(make_user("management")).api.get("drops") == []


def test_peek_pages_through_each_state_and_changes_nothing(vhost):
    vhost.queue("q", {"x-delayed-retry-min": 600_000})
    vhost.send("q", *numbered(6))
    vhost.channel.basic_nack(vhost.channel.basic_get("q")[0].delivery_tag)
    vhost.channel.basic_get("q")
    assert payloads(has(peek(vhost, offset=1, count=2), {"total": 4, "skipped": 0})) == ["3", "4"]
    assert payloads(peek(vhost, offset=9)) == []
    assert payloads(peek(vhost, state="unacked")) == ["1"]
    has(peek(vhost, state="delayed")["items"][0], {"payload": "0", "due": int, "age": NUMBER})
    has(vhost.admin.get(vhost.path("queues", "q")), {"messages": 6, "messages_delayed": 1})
    method, _, body = vhost.channel.basic_get("q")
    assert (body, method.redelivered) == (b"2", False)


def test_peek_reaches_far_and_onto_the_disk(vhost):
    vhost.queue("q")
    vhost.queue("deep")
    channel = vhost.connect().channel()
    for body in numbered(5000):
        channel.basic_publish("", "q", body)
    for _ in range(400):
        channel.basic_publish("", "deep", "é" * 50_000)
    eventually(lambda: vhost.depth("deep") == 400 and vhost.depth("q") == 5000)
    assert payloads(peek(vhost, offset=4500, count=2)) == ["4500", "4501"]
    assert payloads(peek(vhost, "deep", offset=320, count=100, truncate=3)) == ["é"] * 80


def test_peek_into_a_delayed_exchange(admin, vhost):
    vhost.exchange("x", "x-delayed-message", {"x-delayed-type": "fanout"})
    vhost.send("", "later", exchange="x", headers={"x-delay": 600_000})
    assert payloads(admin.get(vhost.path("exchanges", "x", "peek"))) == ["later"]
    assert outcomes(explain(vhost, "x", **{"x-delay": 5})) == [("x", "delayed")]
    assert admin.get(vhost.path("vhosts"))["messages"] == 0


@pytest.mark.parametrize("query", ["state=lost", "count=101", "offset=-1", "truncate=x"])
def test_bad_peek(admin, vhost, query):
    vhost.queue("q")
    assert admin.status("GET", f"{vhost.path('queues', 'q', 'peek')}?{query}") == 400


def test_a_queue_reports_its_waits_and_sorts_by_them(admin, vhost):
    for name in ("idle", "q"):
        vhost.queue(name)
    vhost.send("q", *numbered(3))
    for _ in range(2):
        vhost.channel.basic_ack(vhost.channel.basic_get("q")[0].delivery_tag)
    shape = {"wait": {**SUMMARY, "count": 2}, "ack": {"count": 2}, "oldest_age": NUMBER}
    wait = admin.shows(vhost.path("queues", "q"), {"reactor": int, "latency": shape})["latency"]["wait"]
    assert sum(count for _, count in wait["buckets"]) == 2
    assert 0 < wait["p50"] <= wait["max"] == wait["buckets"][-1][0]
    slowest, idle = admin.get(vhost.path("queues"), sort="latency.wait.p99", sort_reverse="true")
    assert slowest["name"] == "q"
    has(idle["latency"], {"wait": None, "ack": None, "oldest_age": None, "oldest_unacked_age": None, "behind": 0})


def test_reactors(admin, vhost):
    vhost.queue("q")
    vhost.send("q", "m", delivery_mode=2)
    reactors = admin.get("reactors")
    for reactor in reactors:
        has(reactor, {"busy": NUMBER, "turn": {**SUMMARY, "buckets": list}, "long_turns": list})
    has(reactors[admin.get(vhost.path("queues", "q"))["reactor"]], {"sync": SUMMARY})
    [connection] = admin.get(vhost.path("vhosts", "connections"))
    has(reactors[connection["reactor"]], {"socket_to_socket": SUMMARY})
    assert connection["messages_local"] + connection["messages_crossed"] == 1


def test_history_covers_the_users_vhosts(admin, vhost, make_vhost, make_user):
    outsider = make_vhost().grant(make_user("management"))
    vhost.queue("q")

    def moving():
        vhost.send("q", "m")
        # Reactors are read in turn, so one sample may have a publish and only the next its queue's depth.
        return [
            it for it in admin.get(vhost.path("history")) if it["rates"]["publish"] > 0 and it["messages_ready"] > 0
        ]

    sample = eventually(moving)[0]
    has(sample["reactors"][0], {"busy": NUMBER, "turn": SUMMARY})
    [seen, *_] = outsider.api.get("history", since=sample["timestamp"] - 1)
    has(seen, {"timestamp": sample["timestamp"], "messages_ready": 0, "rates": {"publish": 0}})
    assert "reactors" not in seen


def test_explain_takes_only_so_many_keys(admin, vhost):
    def status(count):
        return admin.status(
            "POST", vhost.path("exchanges", "amq.direct", "explain"), {"headers": {"CC": ["k"] * count}}
        )

    assert [status(64), status(65)] == [200, 400]
    vhost.queue("q")
    ends = {"source": "amq.direct", "destination": "q", "destination_type": "queue"}
    admin.post(vhost.path("definitions"), {"bindings": [{**ends, "routing_key": key} for key in numbered(4000)]})
    assert [status(62), status(63)] == [200, 400]


def test_drops_are_for_those_who_may_read(admin, vhost, make_user):
    vhost.queue("q", {"x-max-length": 0})
    vhost.send("typo", "m", exchange="amq.direct")
    vhost.send("q", "m")
    eventually(lambda: len(admin.get(vhost.path("drops"))) == 2)
    cases = [("management", "", []), ("management", "^q$", ["q"]), ("management", "direct", ["typo"])]
    for tag, read, keys in [*cases, ("monitoring", "", ["q", "typo"])]:
        user = vhost.grant(make_user(tag), read=read)
        assert sorted(drop["routing_key"] for drop in user.api.get("drops")) == keys
