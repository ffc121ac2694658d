"""Policies act on queues and exchanges that already exist, alongside their arguments."""

import time

import pika
import pytest

from mgmt import eventually, names, numbered


def test_max_length_trims_a_full_queue_and_stops_when_deleted(admin, vhost):
    vhost.queue("q")
    vhost.send("q", *numbered(5))
    vhost.policy("p", "^q$", {"max-length": 2})
    eventually(lambda: vhost.depth("q") == 2)
    admin.delete(vhost.path("policies", "p"))
    vhost.send("q", "5", "6")
    assert vhost.drain("q") == ["3", "4", "5", "6"]


def test_max_length_bytes(vhost):
    vhost.queue("q")
    vhost.policy("p", "^q$", {"max-length-bytes": 10})
    vhost.send("q", "aaaa", "bbbb", "cccc")
    assert vhost.drain("q") == ["bbbb", "cccc"]


def test_overflow_reject_publish(vhost):
    vhost.queue("q")
    vhost.policy("p", "^q$", {"max-length": 1, "overflow": "reject-publish"})
    vhost.send("q", "first")
    with pytest.raises(pika.exceptions.NackError):
        vhost.send("q", "second")
    assert vhost.drain("q") == ["first"]


def test_message_ttl(vhost):
    vhost.sink("dead")
    vhost.queue("q")
    vhost.policy("p", "^q$", {"message-ttl": 100, "dead-letter-exchange": "dead"})
    vhost.send("q", "m")
    eventually(lambda: vhost.depth("dead") == 1)
    assert vhost.channel.basic_get("dead")[1].headers["x-death"][0]["reason"] == "expired"
    assert vhost.depth("q") == 0


@pytest.mark.parametrize("queue_type", ["classic", "quorum"])
def test_dead_lettering_covers_messages_already_queued(vhost, queue_type):
    vhost.sink("dead")
    vhost.queue("q", {"x-queue-type": queue_type})
    vhost.send("q", "m")
    vhost.policy("p", "^q$", {"dead-letter-exchange": "dead", "dead-letter-routing-key": "rejected"})
    vhost.channel.basic_reject(vhost.channel.basic_get("q")[0].delivery_tag, requeue=False)
    eventually(lambda: vhost.depth("dead") == 1)
    method, _, body = vhost.channel.basic_get("dead")
    assert (method.routing_key, body) == ("rejected", b"m")


def test_alternate_exchange_comes_and_goes(admin, vhost):
    vhost.sink("unrouted")
    vhost.exchange("x")
    vhost.send("k", "before", exchange="x")
    vhost.policy("p", "^x$", {"alternate-exchange": "unrouted"}, apply_to="exchanges")
    vhost.send("k", "during", exchange="x")
    admin.delete(vhost.path("policies", "p"))
    vhost.send("k", "after", exchange="x")
    assert vhost.drain("unrouted") == ["during"]


def test_expires_deletes_only_unused_queues(admin, vhost):
    vhost.queue("busy")
    vhost.queue("idle")
    vhost.channel.basic_consume("busy", lambda *_: None)
    vhost.policy("p", ".*", {"expires": 200})
    eventually(lambda: admin.status("GET", vhost.path("queues", "idle")) == 404)
    time.sleep(0.3)
    assert names(admin.get(vhost.path("queues"))) == ["busy"]


def test_lower_max_length_wins_between_argument_and_policy(vhost):
    vhost.policy("p", ".*", {"max-length": 3})
    for name, limit in (("lower", 1), ("higher", 5)):
        vhost.queue(name, {"x-max-length": limit})
        vhost.send(name, *numbered(6))
    assert (vhost.depth("lower"), vhost.depth("higher")) == (1, 3)


def test_lower_ttl_wins_between_argument_and_policy(vhost):
    for name, argument, policy in (("a", 50, 600000), ("b", 600000, 50)):
        vhost.queue(name, {"x-message-ttl": argument})
        vhost.policy(name, f"^{name}$", {"message-ttl": policy})
        vhost.send(name, "m")
    eventually(lambda: (vhost.depth("a"), vhost.depth("b")) == (0, 0))


def test_dead_letter_argument_wins_while_other_policy_keys_still_apply(vhost):
    vhost.sink("by-argument")
    vhost.sink("by-policy")
    vhost.queue("q", {"x-dead-letter-exchange": "by-argument"})
    vhost.policy("p", "^q$", {"dead-letter-exchange": "by-policy", "max-length": 1})
    vhost.send("q", "old", "new")
    eventually(lambda: vhost.depth("by-argument") == 1)
    assert (vhost.drain("by-policy"), vhost.drain("q")) == ([], ["new"])


def test_overflow_argument_wins(vhost):
    vhost.queue("q", {"x-overflow": "drop-head"})
    vhost.policy("p", "^q$", {"overflow": "reject-publish", "max-length": 1})
    vhost.send("q", "old", "new")
    assert vhost.drain("q") == ["new"]


def test_alternate_exchange_argument_wins(vhost):
    vhost.sink("by-argument")
    vhost.sink("by-policy")
    vhost.exchange("x", arguments={"alternate-exchange": "by-argument"})
    vhost.policy("p", "^x$", {"alternate-exchange": "by-policy"})
    vhost.send("k", "m", exchange="x")
    assert (vhost.drain("by-argument"), vhost.drain("by-policy")) == (["m"], [])
