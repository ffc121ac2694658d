"""Dead letters that go round, multiply, or have nowhere to go."""

import time

import pytest

from harness import dead_letter_to
from shortcuts import NEVER_MS, deaths, fill, numbered
from wire import eventually


def at_least_once(ch, exchange, **more):
    arguments = {"x-queue-type": "quorum", "x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish"}
    return ch.queue({**arguments, "x-message-ttl": 0, "x-dead-letter-exchange": exchange, **more}, durable=True)


def test_message_that_a_client_publishes_again_is_no_cycle(ch, dead):
    work = ch.queue(dead_letter_to(dead))
    wait = ch.queue({"x-message-ttl": 0, **dead_letter_to(work)})
    ch.put(work, "again", expiration="0")
    ch.put(wait, "again", headers=ch.take(dead).headers)
    assert ch.take(work).text == "again"


def test_retry_goes_only_to_the_queue_that_refused(ch):
    exchange = ch.exchange("fanout")
    healthy = ch.bind(ch.queue(), exchange)
    full = ch.bind(ch.queue({"x-max-length": 1, "x-overflow": "reject-publish"}), exchange)
    ch.put(full, "in the way")
    ch.put(at_least_once(ch, exchange), "letter")
    assert ch.take(healthy).text == "letter"
    ch.sync()
    assert [ch.take(full).text for _ in range(2)] == ["in the way", "letter"]
    assert ch.drain(healthy) == []


def test_dead_letter_for_a_missing_exchange_is_counted_as_lost(start_broker):
    broker = start_broker()
    ch = broker.channel(confirm=True)
    queue = ch.queue({"x-message-ttl": 0, "x-dead-letter-exchange": "missing"})
    ch.put(queue, "a", "b")
    eventually(lambda: broker.get(f"/api/queues/%2F/{queue}").get("message_stats", {}).get("discard"), 2)
    assert [(it["reason"], it["queue"], it["count"]) for it in broker.get("/api/drops")] == [("expired", queue, 2)]


def test_what_a_full_queue_refuses_is_shown_as_dropped(start_broker):
    broker = start_broker()
    ch = broker.channel(confirm=True)
    exchange = ch.exchange("x-delayed-message", {"x-delayed-type": "fanout"})
    full = ch.bind(ch.queue({"x-max-length": 0, "x-overflow": "reject-publish"}), exchange)
    source = ch.queue({"x-message-ttl": 0, **dead_letter_to(full)})
    ch.put(source, "dead")
    ch.publish(exchange, "", "delayed", headers={"x-delay": 1})
    drops = {("refused", source), ("refused", None)}
    eventually(lambda: {(drop["reason"], drop["queue"]) for drop in broker.get("/api/drops")}, drops)


def test_kept_dead_letters_count_against_the_limit_and_go_with_a_purge(ch, names):
    exchange = names.exchange()
    queue = at_least_once(ch, exchange, **{"x-max-length": 5})
    assert ch.put(queue, *numbered(8)) == [True] * 5 + [False] * 3
    assert ch.call("queue.purge", queue=queue).message_count == 5
    assert ch.put(queue, "kept") == [True]
    target = ch.bind(ch.queue(), ch.exchange("fanout", name=exchange))
    assert ch.take(target).text == "kept"


def test_quorum_queue_passes_a_transient_message_on_as_a_stored_one(start_broker):
    broker = start_broker()
    ch = broker.channel(confirm=True)
    target = ch.queue(durable=True)
    ch.put(at_least_once(ch, "", **dead_letter_to(target)), "letter")
    eventually(lambda: ch.depth(target), 1)
    ch.connection.close()
    broker.process.terminate()
    assert broker.process.wait(30) == 0
    assert start_broker().channel().drain(target) == ["letter"]


@pytest.mark.parametrize(("requeue", "reason"), [(False, "rejected"), (True, "delivery_limit")])
def test_kept_dead_letter_stays_dead_over_restarts(start_broker, requeue, reason):
    broker = start_broker()
    ch = broker.channel(confirm=True)
    queue = at_least_once(ch, "later", **{"x-message-ttl": NEVER_MS, "x-delivery-limit": 0})
    ch.put(queue, "poison")
    ch.reject(ch.get(queue), requeue=requeue)
    for _ in range(2):
        ch.connection.close()
        broker.process.terminate()
        assert broker.process.wait(30) == 0
        broker = start_broker()
        ch = broker.channel()
        assert ch.get(queue) is None
    target = ch.bind(ch.queue(), ch.exchange("fanout", name="later"))
    assert deaths(ch.take(target)) == [(queue, reason, 1)]


def test_stop_during_expiry_repeats_no_dead_letter(start_broker):
    broker = start_broker()
    ch, target = broker.channel(confirm=True), broker.channel().queue(durable=True)
    queue = ch.queue({"x-message-ttl": 300, **dead_letter_to(target)}, durable=True)
    fill(ch, queue, numbered(5000), delivery_mode=2)
    ch.connection.close()
    broker.process.terminate()
    assert broker.process.wait(30) == 0
    ch = start_broker().channel()
    eventually(lambda: ch.depth(queue), 0)
    eventually(lambda: ch.depth(target) >= 5000)
    assert ch.depth(target) == 5000


def test_full_queues_that_all_feed_each_other_hold_up_no_client(start_broker):
    broker = start_broker()
    ch = broker.channel(confirm=True)
    exchange = ch.exchange("fanout")
    for _ in range(8):
        ch.bind(ch.queue({"x-max-length": 0, "x-dead-letter-exchange": exchange}), exchange)
    assert ch.publish(exchange, "", "spark")
    time.sleep(0.2)
    queue = ch.queue()
    ch.put(queue, "bystander")
    assert ch.drain(queue) == ["bystander"]
    # A clean stop would first follow all 110,000 ways through the queues.
    broker.kill()
