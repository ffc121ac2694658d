"""Peeking, `leveret find`, `move`, `discard` and `redrive`, on queues that are mostly on disk."""

import json
import random
import signal
import threading

import pytest
import requests

from harness import dead_letter_to
from process import TIGHT_LIMIT
from shortcuts import NEVER_MS, deaths, fill, numbered, receive
from wire import eventually

LAZY = {"x-queue-mode": "lazy"}
QUORUM = {"x-queue-type": "quorum"}


@pytest.fixture
def broker(start_broker):
    return start_broker(config=TIGHT_LIMIT)


def peek(broker, queue, offset=0, count=100, state="ready"):
    page = broker.get(f"/api/queues/%2F/{queue}/peek?offset={offset}&count={count}&state={state}")
    return [item["payload"] for item in page["items"]]


def found(broker, queue, *matches):
    return [it["payload"] for it in broker.admin("find", queue, "--json", *(f"--match={it}" for it in matches))]


def take_all(ch, queue):
    count = ch.depth(queue)
    tag = ch.consume(queue, no_ack=True)
    bodies = receive(ch, count)
    ch.cancel(tag)
    return bodies


def test_a_queue_larger_than_the_memory_is_searched_and_moved_beside_a_bystander(broker, ch):
    source, odd, rest = (ch.queue(durable=True) for _ in range(3))
    bodies = [f"{number:05}".ljust(20_000, "x") for number in range(6000)]
    for first in range(0, len(bodies), 250):
        for number in range(first, first + 250):
            properties = {"message_id": str(number), "headers": {"rest": number % 2}, "delivery_mode": 1 + number % 2}
            ch.publish("", source, bodies[number], wait=False, **properties)
        ch.all_confirms()

    bystander, is_over, round_trips = broker.channel(confirm=True), threading.Event(), []

    def stand_by(queue):
        while not is_over.wait(0.01):
            round_trips.append(bystander.put(queue, "ping", delivery_mode=2) and bystander.drain(queue))

    thread = threading.Thread(target=stand_by, args=[bystander.queue(durable=True)])
    thread.start()
    try:
        assert found(broker, source, "message_id=5432") == found(broker, source, "body=05432x") == [bodies[5432]]
        assert broker.admin("discard", source, "--match", "message_id=3001") == "discarded 1 message\n"
        assert broker.admin("move", source, odd, "--match", "header.rest=1") == "moved 2999 messages\n"
        assert broker.admin("move", source, rest, "--json")["count"] == 3000
    finally:
        is_over.set()
        thread.join()
    assert len(round_trips) > 3
    assert all(trip == ["ping"] for trip in round_trips)
    assert ch.depth(source) == 0
    assert take_all(ch, odd) == [body for body in bodies[1::2] if body != bodies[3001]]
    assert take_all(ch, rest) == bodies[::2]
    assert "publishers are blocked" not in broker.log()


@pytest.mark.parametrize(
    ("arguments", "properties"),
    [
        (LAZY, lambda _: {}),
        (LAZY | {"x-max-priority": 3}, lambda rng: {"priority": rng.randrange(4)}),
        # Such a queue cuts its pages by the deadlines, so each has messages from all over the queue.
        ({}, lambda rng: {"expiration": str(NEVER_MS + rng.randrange(NEVER_MS))}),
        (QUORUM, lambda rng: {"priority": rng.choice([0, 9])}),
    ],
    ids=["lazy", "priorities", "deadlines", "quorum"],
)
def test_peek_shows_the_order_of_delivery_also_after_a_restart(start_broker, arguments, properties):
    broker, rng, count = start_broker(config=TIGHT_LIMIT), random.Random(1), 6000
    ch = broker.channel(confirm=True)
    queue = ch.queue(arguments, durable=True)
    for body in numbered(count, 100 if "x-queue-mode" in arguments else 4000):
        ch.publish("", queue, body, wait=False, delivery_mode=2, **properties(rng))
    ch.all_confirms()
    offsets = [0, 1000, 2950, 4444, count - 50]
    pages = [peek(broker, queue, offset) for offset in offsets]
    broker.stop()

    broker = start_broker(config=TIGHT_LIMIT)
    assert [peek(broker, queue, offset) for offset in reversed(offsets)] == pages[::-1]
    assert peek(broker, queue, count) == []
    with_77 = found(broker, queue, "body=77")
    assert broker.admin("discard", queue, "--match=body=77", "--json")["count"] == len(with_77) > 100
    after = [peek(broker, queue, offset) for offset in offsets]
    delivered = take_all(broker.channel(), queue)
    assert after == [delivered[offset : offset + 100] for offset in offsets]
    assert sorted(map(int, delivered + with_77)) == list(range(count))
    assert not any("77" in body for body in delivered)
    if arguments != QUORUM:
        assert [body for body in pages[0] if "77" not in body] == delivered[: 100 - "".join(pages[0]).count("77")]


def test_peek_and_discard_work_under_a_memory_alarm(start_broker):
    broker = start_broker()
    ch = broker.channel(confirm=True)
    queue, bodies = ch.queue(durable=True), numbered(3000, 500)
    fill(ch, queue, bodies, delivery_mode=2)
    broker.stop()
    broker = start_broker(config="memory_limit = '1MB'")
    eventually(lambda: broker.get("/api/nodes")[0]["mem_alarm"])
    assert (peek(broker, queue), peek(broker, queue, 2900)) == (bodies[:100], bodies[2900:])
    assert broker.admin("discard", queue, "--match", "body=02901") == "discarded 1 message\n"
    assert peek(broker, queue, 2900, 2) == [bodies[2900], bodies[2902]]


def test_delayed_and_unacked_messages_are_found_and_only_the_delayed_are_taken(broker, ch):
    queue, other = ch.queue({"x-delayed-retry-min": NEVER_MS}), ch.queue()
    bodies = numbered(1500, 20_000)
    fill(ch, queue, bodies)
    holder = broker.channel()
    tag = holder.consume(queue)
    deliveries = [holder.delivery() for _ in bodies]
    holder.cancel(tag)
    holder.nack(deliveries[-2], requeue=True, multiple=True)
    eventually(lambda: broker.get(f"/api/queues/%2F/{queue}")["messages_delayed"], 1499)
    assert peek(broker, queue, 1400, 5, "delayed") == bodies[1400:1405]
    states = broker.admin("find", queue, "--match=body=0149", "--json")
    assert [(it["payload"][-4:], it["state"]) for it in states[-2:]] == [("1498", "delayed"), ("1499", "unacked")]
    assert broker.admin("move", queue, other) == "moved 1499 messages\nleft 1 message that consumers hold\n"
    assert take_all(ch, other) == bodies[:-1]


def test_find_matches_every_kind_of_field_and_prints_text_safely(broker, ch):
    queue, exchange = ch.queue(), ch.exchange("fanout")
    ch.bind(queue, exchange)
    headers = {"tenant": "acme", "size": 3, "urgent": True, "tags": ["a", "b"]}
    ch.publish(exchange, "eu.order", "one\n\x1b[2J=two", priority=4, type="order", headers=headers)
    ch.put(queue, "other", headers={"tenant": "acme2"})
    ch.put(queue, b"\xff")
    matches = ["routing_key=eu.order", f"exchange={exchange}", "priority=4", "type=order", "body=J=tw"]
    matches += ["header.tenant=acme", "header.size=3", "header.urgent=true", "header.tags=b"]
    for match in matches:
        assert len(found(broker, queue, match)) == 1, match
    assert len(found(broker, queue, *matches)) == 1
    assert found(broker, queue, "priority=4", "body=other") == []
    assert len(broker.admin("find", queue, "--json", "--limit", "2")) == 2
    text = broker.admin("find", queue)
    for part in ("  body: one\n    \\u001b[2J=two\n", "  header.size: 3\n", "body in Base64: /w==", "found 3 messages"):
        assert part in text
    assert not ch.get(queue).redelivered


def test_a_stream_is_a_destination_and_is_searched_but_gives_nothing_up(broker, ch):
    queue, stream, bodies = ch.queue(), ch.queue({"x-queue-type": "stream"}, durable=True), numbered(3000, 1000)
    assert found(broker, stream) == []
    fill(ch, queue, bodies)
    assert broker.admin("move", queue, stream) == "moved 3000 messages\n"
    [message] = broker.admin("find", stream, "--match", "body=02718", "--json")
    assert (message["offset"], message["payload"]) == (2718, bodies[2718])
    assert found(broker, stream) == bodies
    assert peek(broker, stream, 2950) == bodies[2950:]
    for arguments in (["move", stream, queue], ["redrive", stream], ["discard", stream, "--match", "body=1"]):
        assert "is a stream" in broker.attempt(*arguments).stderr
    broker.put("/api/policies/%2F/short", {"pattern": "", "definition": {"max-length-bytes": 10_000}})
    eventually(lambda: found(broker, stream), bodies[-10:])


def test_bad_input_changes_nothing(broker, ch):
    queue = ch.queue()
    ch.put(queue, "kept")
    for arguments, cause in [
        (["discard", queue], "needs --match"),
        (["discard", queue, "--match", "colour=red"], "no field 'colour'"),
        (["discard", queue, "--match", "body="], "needs some text"),
        (["discard", queue, "--match", "kept"], "FIELD=VALUE"),
        (["find", queue, "--match", "priority=high"], "whole number"),
        (["move", queue, "nowhere"], "no queue 'nowhere'"),
        (["move", queue, queue], "to itself"),
        (["redrive", "nowhere"], "no queue 'nowhere'"),
    ]:
        result = broker.attempt(*arguments)
        assert (result.returncode, result.stdout) == (1, ""), arguments
        assert cause in result.stderr
    for body in ({"matches": ["body=x"]}, {"cursor": "1-2"}, {"cursor": "1-1-0-0-0"}, {"match": [1]}):
        assert broker.post(f"/api/queues/%2F/{queue}/redrive", body)["error"] == "bad_request", body
    assert ch.drain(queue) == ["kept"]


@pytest.mark.parametrize("overflow", ["reject-publish", "reject-publish-dlx"])
def test_a_move_to_a_queue_that_refuses_stops_and_leaves_the_rest_as_it_was(broker, ch, overflow):
    source, dead, bodies = ch.queue(LAZY), ch.queue(), numbered(2000)
    small = ch.queue({"x-max-length": 600, "x-overflow": overflow, **dead_letter_to(dead)})
    fill(ch, source, bodies)
    result = broker.attempt("move", source, small)
    assert (result.returncode, result.stdout) == (1, "moved 600 messages\n")
    assert "is full" in result.stderr
    assert take_all(ch, small) == bodies[:600]
    assert ch.drain(dead) == (["600"] if overflow.endswith("dlx") else [])
    assert not ch.get(source, no_ack=True).redelivered
    assert take_all(ch, source) == bodies[601:]


def test_redrive_sends_each_letter_to_its_own_queue_with_a_fresh_count(broker, ch):
    dead, exchange = ch.queue(durable=True), ch.exchange("fanout")
    limited = ch.queue(QUORUM | {"x-delivery-limit": 1} | dead_letter_to(dead), durable=True)
    rejecting, gone, healthy = ch.queue(dead_letter_to(dead)), ch.queue(dead_letter_to(dead)), ch.queue()
    for queue in (limited, rejecting, gone, healthy):
        ch.bind(queue, exchange)
    ch.publish(exchange, "eu.order", "job", user_id="guest", headers={"tenant": "acme"})
    for queue, requeue in ((limited, True), (limited, True), (rejecting, False), (gone, False)):
        ch.reject(ch.take(queue, no_ack=False), requeue=requeue)
    ch.put(dead, "never died")
    eventually(lambda: ch.depth(dead), 4)
    ch.call("queue.delete", queue=gone)

    report = broker.admin("redrive", dead, "--json")
    assert report == {"examined": 4, "count": 2, "not_dead": 1, "queue_gone": 1, "unacked": 0, "stopped": None}
    assert [ch.depth(queue) for queue in (limited, rejecting, healthy, dead)] == [1, 1, 1, 2]
    message = ch.get(limited)
    assert (message.exchange, message.routing_key, message.redelivered) == (exchange, "eu.order", False)
    assert (message.headers["tenant"], deaths(message)) == ("acme", [(limited, "delivery_limit", 1)])
    assert "x-delivery-count" not in message.headers
    ch.reject(message, requeue=True)
    assert ch.take(limited).headers["x-delivery-count"] == 1


def test_a_redrive_is_not_taken_for_a_duplicate(broker, ch):
    dead = ch.queue()
    queue = ch.queue({"x-deduplication-window": NEVER_MS, **dead_letter_to(dead)})
    ch.put(queue, "first", "second", message_id="42")
    ch.reject(ch.get(queue), requeue=False)
    eventually(lambda: ch.depth(dead), 1)
    assert broker.admin("redrive", dead) == "sent back 1 message\n"
    assert ch.drain(queue) == ["first"]


def test_a_redrive_ends_although_its_letters_die_again_at_once(broker, ch):
    dead = ch.queue()
    fill(ch, ch.queue({"x-message-ttl": 0, **dead_letter_to(dead)}), numbered(3000))
    eventually(lambda: ch.depth(dead), 3000)
    assert broker.admin("redrive", dead) == "sent back 3000 messages\n"
    eventually(lambda: ch.depth(dead), 3000)


def test_a_consumer_and_a_move_never_both_get_a_message(broker, ch):
    source, destination, bodies = ch.queue(LAZY), ch.queue(), numbered(20_000)
    fill(ch, source, bodies)
    mover, consumed = broker.begin("move", source, destination), []
    while message := ch.get(source, no_ack=True):
        consumed.append(message.text)
    assert mover.wait(60) == 0
    assert sorted(consumed + take_all(ch, destination), key=int) == bodies


def test_a_move_that_is_cancelled_or_killed_loses_nothing_and_what_it_reports_is_stored(start_broker):
    broker = start_broker(config=TIGHT_LIMIT)
    ch, bodies = broker.channel(confirm=True), numbered(12_000)
    # Such a destination is sent one message at a time, so the move lasts.
    source, slow = ch.queue(LAZY, durable=True), ch.queue({"x-overflow": "reject-publish-dlx"}, durable=True)
    fast = ch.queue(durable=True)
    fill(ch, source, bodies, delivery_mode=2)

    mover = broker.begin("move", source, slow, "--json")
    eventually(lambda: ch.depth(slow) > 0)
    mover.send_signal(signal.SIGINT)
    report = json.loads(mover.communicate(timeout=60)[0])
    assert (mover.returncode, report["stopped"]) == (1, "cancelled")
    broker.kill()
    broker = start_broker(config=TIGHT_LIMIT)
    ch = broker.channel()
    assert (ch.depth(slow), ch.depth(source)) == (report["count"], len(bodies) - report["count"])

    mover = broker.begin("move", source, fast)
    while ch.depth(fast) < 1000:
        # The whole move may have come after that count.
        assert mover.poll() is None or ch.depth(fast) >= 1000
    broker.kill()
    mover.wait(60)
    broker = start_broker(config=TIGHT_LIMIT)
    broker.admin("move", source, fast)
    ch = broker.channel()
    arrived = take_all(ch, slow) + take_all(ch, fast)
    assert list(dict.fromkeys(arrived)) == bodies
    assert len(arrived) <= len(bodies) + 512


def test_each_needs_the_permissions_of_its_gets_and_publishes(broker, ch):
    source, destination = ch.queue(), ch.queue()
    ch.put(source, "kept")
    broker.put("/api/users/operator", {"password": "secret", "tags": "management"})

    def statuses(read, write):
        broker.put("/api/permissions/%2F/operator", {"configure": "", "read": read, "write": write})
        bodies = {"find": {}, "discard": {"match": "body=x"}, "redrive": {}, "move": {"destination": destination}}
        url, auth = f"{broker.http_url}/api/queues/%2F/{source}", ("operator", "secret")
        return [requests.post(f"{url}/{it}", json=bodies[it], auth=auth, timeout=60).status_code for it in bodies]

    assert statuses(read=destination, write=".*") == [401, 401, 401, 401]
    assert statuses(read=source, write=destination) == [200, 200, 401, 401]
    assert ch.depth(source) == 1
    assert statuses(read=source, write=r"^amq\.default$") == [200, 200, 200, 200]
    assert ch.drain(destination) == ["kept"]

    # Like a publish, a move cannot speak for another user.
    ch.put(source, "anonymous")
    ch.put(source, "signed", "behind", user_id="guest")
    url = f"{broker.http_url}/api/queues/%2F/{source}/move"

    def move():
        return requests.post(url, json={"destination": destination}, auth=("operator", "secret"), timeout=60).json()

    answer = move()
    assert answer["count"] == 1 and "user_id 'guest'" in answer["stopped"]
    broker.put("/api/users/operator", {"password": "secret", "tags": "management,impersonator"})
    assert move()["count"] == 2
    assert ch.drain(destination) == ["anonymous", "signed", "behind"]
