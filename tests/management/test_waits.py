"""Which queues and consumers are behind, now and in the history."""

import time

import pytest

from mgmt import NUMBER, eventually, has, numbered

KINDS = {
    "classic": {},
    "lazy": {"x-queue-mode": "lazy"},
    "quorum": {"x-queue-type": "quorum"},
    "stream": {"x-queue-type": "stream"},
}


def consume(channel, queue, tag, prefetch, on_message=None):
    channel.basic_qos(prefetch_count=prefetch)
    channel.basic_consume(queue, on_message or (lambda *_: None), consumer_tag=tag)


def ack(channel, method, *_):
    channel.basic_ack(method.delivery_tag)


def by_tag(admin, vhost):
    return {it["consumer_tag"]: it for it in admin.get(vhost.path("consumers"))}


@pytest.mark.parametrize("kind", KINDS)
def test_queues_are_ranked_by_how_far_behind_they_are(admin, vhost, kind):
    for name in ("abandoned", "hung", "healthy"):
        vhost.queue(name, KINDS[kind])
    hung, healthy = vhost.open(), vhost.open()
    consume(hung, "hung", "hung", 100)
    consume(healthy, "healthy", "healthy", 100, ack)
    for name in ("abandoned", "hung", "healthy"):
        vhost.send(name, *numbered(3), delivery_mode=2)
        time.sleep(0.05)

    # A stream that nobody reads keeps its messages, and nobody is behind.
    order = ["abandoned", "healthy", "hung"] if kind == "stream" else ["healthy", "hung", "abandoned"]

    def ranked():
        healthy.connection.process_data_events(0.05)
        rows = {it["name"]: it["latency"] for it in admin.get(vhost.path("queues"), sort="latency.behind")}
        # Reactors are read in turn, and one that answers late has older messages.
        assert list(rows) == order
        return rows["healthy"]["behind"] == 0 and (rows["healthy"]["ack"] or {}).get("count") == 3 and rows

    rows = eventually(ranked)
    assert rows["hung"]["behind"] == rows["hung"]["oldest_unacked_age"] >= 50_000
    assert rows["abandoned"]["oldest_unacked_age"] is None
    assert rows["abandoned"]["behind"] == (0 if kind == "stream" else rows["abandoned"]["oldest_age"])
    assert 15e6 <= rows["healthy"]["window"] <= 30e6


def test_the_oldest_unacked_is_found_among_very_many_consumers(admin, vhost):
    vhost.queue("q")
    channel = vhost.open()
    for tag in numbered(600):
        channel.basic_consume("q", lambda *_: None, consumer_tag=tag, arguments={"x-priority": int(tag == "599")})
    vhost.send("q", "m")
    [queue] = admin.get(vhost.path("queues"))
    assert queue["latency"]["behind"] > 0
    eventually(lambda: [it for it in admin.get(vhost.path("history"))[-1:] if it["worst_queue"]])


def test_fast_slow_and_stuck_consumers_look_different(admin, vhost):
    vhost.queue("q")
    channel, due = vhost.open(), []
    consume(channel, "q", "fast", 1, ack)
    consume(channel, "q", "slow", 1, lambda _, method, *__: due.append((time.monotonic() + 0.5, method.delivery_tag)))
    consume(channel, "q", "stuck", 1)

    def measured():
        for _ in range(20):
            vhost.send("q", "m")
            channel.connection.process_data_events(0.005)
            if due and due[0][0] < time.monotonic():
                channel.basic_ack(due.pop()[1])
        rows = by_tag(admin, vhost)
        fast, slow, stuck = (rows[tag]["message_stats"]["ack_details"]["rate"] for tag in ("fast", "slow", "stuck"))
        return fast > slow > stuck == 0 and rows

    rows = eventually(measured)
    assert rows["fast"]["latency"]["ack_time"] < 500_000 <= rows["slow"]["latency"]["ack_time"]
    has(
        rows["stuck"],
        {"messages_unacknowledged": 1, "message_stats": {"deliver_get": 1}, "latency": {"ack_time": None}},
    )
    assert admin.get(vhost.path("consumers"), sort="latency.oldest_unacked_age")[-1]["consumer_tag"] == "stuck"


def test_a_consumers_oldest_is_found_behind_those_of_another(admin, vhost):
    channel = vhost.open()
    for name, count in (("first", 2500), ("second", 1), ("idle", 0)):
        vhost.queue(name)
        consume(channel, name, name, 0)
        publisher = vhost.connect().channel()
        for body in numbered(count):
            publisher.basic_publish("", name, body)
        admin.shows(vhost.path("queues", name), {"messages_unacknowledged": count})
    eventually(
        lambda: [by_tag(admin, vhost)[tag]["messages_unacknowledged"] for tag in ("first", "second")] == [2500, 1]
    )
    ages = {tag: it["latency"]["oldest_unacked_age"] for tag, it in by_tag(admin, vhost).items()}
    assert ages["first"] > ages["second"] > 0 and ages["idle"] is None


def test_peek_says_who_holds_a_message(admin, vhost):
    vhost.queue("q")
    vhost.send("q", "got", "consumed", "ready")
    getter, consumer = vhost.open(), vhost.open()
    getter.basic_get("q")
    consume(consumer, "q", "worker", 1)
    admin.shows(vhost.path("queues", "q"), {"messages_unacknowledged": 2})
    route = vhost.path("queues", "q", "peek")
    items = {it["payload"]: it for it in admin.get(route, state="unacked")["items"]}
    channel = by_tag(admin, vhost)["worker"]["channel_details"]
    holder = {"consumer_tag": "worker", "channel": channel["name"], "connection": channel["connection_name"]}
    has(items["consumed"], {"holder": {**holder, "user": channel["user"]}, "held_for": NUMBER})
    has(items["got"], {"holder": {"consumer_tag": None, "channel": str}})
    assert items["got"]["holder"]["channel"] != channel["name"]
    assert "holder" not in admin.get(route)["items"][0]


def test_the_history_explains_an_incident_that_nobody_watched(admin, vhost):
    vhost.queue("orders")
    began = admin.get("history", sort_reverse="true", page=1, page_size=1)["items"]
    vhost.send("orders", *numbered(5), delivery_mode=2)

    def history(**query):
        return admin.get(vhost.path("history"), **{"since": began[0]["timestamp"] if began else 0, **query})

    def count(samples, name):
        return sum(it[name]["count"] for it in samples if it[name])

    time.sleep(2.5)
    # This holds at the first look, unless a sample has come late.
    eventually(lambda: [it for it in history() if it["worst_queue"] and it["worst_queue"]["behind"] > 1e6])
    vhost.drain("orders")
    samples = eventually(lambda: count(history(), "wait") == 5 and history())
    assert count(samples, "confirm") == 5
    assert sum(it["rates"]["publish"] * it["length"] / 1e6 for it in samples) == pytest.approx(5, abs=0.5)
    assert max(it["wait"]["p50"] for it in samples if it["wait"]) > 2.4e6
    worst = [it for it in samples if it["worst_queue"] and it["messages_ready"] == 5][-1]
    has(worst, {"worst_queue": {"vhost": vhost.name, "name": "orders"}, "turn": dict, "busy": NUMBER})
    assert worst["worst_queue"]["behind"] > 1e6

    [only] = history(since=worst["timestamp"] - 100, until=worst["timestamp"] - 50)
    assert only["worst_queue"] == worst["worst_queue"]
    coarse = history(step=3600)
    assert len(coarse) <= 2 and count(coarse, "wait") == 5 and max(it["messages_ready"] for it in coarse) == 5


@pytest.mark.parametrize("query", ["step=0", "step=86401", "until=x", "since=-1"])
def test_a_bad_range_is_refused(admin, query):
    assert admin.status("GET", f"history?{query}") == 400
