"""Expiry anywhere in a queue, and where dead letters go."""

import time

import pytest

from codec import Field
from harness import dead_letter_to
from shortcuts import NEVER_MS, deaths, fill, numbered, receive, takes_at_least
from wire import eventually, texts

NEVER = str(NEVER_MS)


@pytest.mark.parametrize("ahead", [NEVER, None], ids=["long-lived head", "immortal head"])
@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_message_expires_behind_one_that_does_not(ch, dead, kind, ahead):
    queue = ch.queue({"x-queue-type": kind, **dead_letter_to(dead)}, durable=True)
    ch.put(queue, "head", expiration=ahead)
    with takes_at_least(200):
        ch.put(queue, "brief", expiration="200")
        ch.put(queue, "tail")
        assert ch.take(dead).text == "brief"
    assert ch.depth(queue) == 2
    assert ch.drain(queue) == ["head", "tail"]


def test_messages_expire_at_every_priority(ch, dead):
    queue = ch.queue({"x-max-priority": 255, **dead_letter_to(dead)})
    for priority in (0, 7, 255):
        ch.put(queue, f"kept {priority}", priority=priority)
        ch.put(queue, f"brief {priority}", priority=priority, expiration="30")
    assert {ch.take(dead).text for _ in range(3)} == {"brief 0", "brief 7", "brief 255"}
    assert ch.drain(queue) == ["kept 255", "kept 7", "kept 0"]


def test_expired_message_that_overtook_live_ones_is_not_delivered(ch):
    queue = ch.queue({"x-max-priority": 5})
    ch.put(queue, "live")
    ch.put(queue, "expired", priority=5, expiration="1")
    time.sleep(0.05)
    assert ch.drain(queue) == ["live"]


def test_expiry_in_the_middle_makes_room_under_both_limits(ch):
    queue = ch.queue({"x-max-length": 2, "x-max-length-bytes": 10, "x-overflow": "reject-publish"})
    ch.put(queue, "first")
    ch.put(queue, "brief", expiration="30")
    eventually(lambda: ch.depth(queue), 1)
    assert ch.put(queue, "third", "extra") == [True, False]
    assert ch.drain(queue) == ["first", "third"]


def test_acked_and_purged_messages_do_not_expire_later(ch, dead):
    queue = ch.queue(dead_letter_to(dead))
    tag = ch.consume(queue)
    ch.put(queue, "acked", expiration="100")
    ch.ack(ch.delivery())
    ch.cancel(tag)
    ch.put(queue, "purged", expiration=NEVER)
    ch.call("queue.purge", queue=queue)
    ch.put(queue, "kept", "kept")
    ch.put(queue, "marker", expiration="200")
    assert (ch.take(dead).text, ch.drain(queue)) == ("marker", ["kept", "kept"])


def test_message_with_ttl_zero_expires_when_requeued(ch, dead):
    queue = ch.queue({"x-message-ttl": 0, **dead_letter_to(dead)})
    ch.consume(queue)
    ch.put(queue, "m")
    message = ch.delivery()
    time.sleep(0.01)
    ch.reject(message, requeue=True)
    assert deaths(ch.take(dead)) == [(queue, "expired", 1)]
    assert ch.deliveries(0) == []


def test_next_queues_ttl_starts_at_the_dead_lettering(ch, dead):
    second = ch.queue({"x-message-ttl": 200, **dead_letter_to(dead)})
    first = ch.queue(dead_letter_to(second))
    with takes_at_least(400):
        ch.put(first, "m", expiration="200")
        assert deaths(ch.take(dead)) == [(second, "expired", 1), (first, "expired", 1)]


def test_huge_ttls_do_not_wrap_round(ch):
    ten_years = Field("l", 315_360_000_000)
    queue = ch.queue({"x-message-ttl": ten_years, "x-expires": ten_years})
    ch.put(queue, "m", expiration=str(2**32 + 1))
    time.sleep(0.05)
    assert ch.drain(queue) == ["m"]


def test_cycle_is_judged_for_each_destination(ch, dead):
    exchange = ch.exchange("fanout")
    looping = ch.bind(ch.queue({"x-message-ttl": 10, "x-dead-letter-exchange": exchange}), exchange)
    ch.bind(dead, exchange)
    ch.put(looping, "first")
    assert deaths(ch.take(dead)) == [(looping, "expired", 1)]
    ch.put(looping, "second")
    assert ch.take(dead).text == "second"
    assert ch.depth(looping) == 0


def test_retry_loop_through_a_waiting_queue_never_ends(broker, ch, names):
    work = names.queue()
    wait = broker.channel().queue({"x-message-ttl": 0, **dead_letter_to(work)})
    ch.consume(ch.queue(dead_letter_to(wait), name=work))
    ch.put(work, "m")
    for _ in range(300):
        ch.reject(ch.delivery(), requeue=False)
    assert deaths(ch.delivery()) == [(wait, "expired", 300), (work, "rejected", 300)]


def test_full_queue_that_dead_letters_into_itself_settles(ch, names):
    queue = names.queue()
    ch.queue({"x-max-length": 2, **dead_letter_to(queue)}, name=queue)
    fill(ch, queue, numbered(100))
    assert ch.drain(queue) == ["98", "99"]


@pytest.mark.parametrize("overflow", ["drop-head", "reject-publish-dlx"])
def test_two_full_queues_that_dead_letter_into_each_other_settle(broker, ch, names, overflow):
    left, right = names.queue(), names.queue()
    for queue, other in [(left, right), (right, left)]:
        broker.channel().queue({"x-max-length": 1, "x-overflow": overflow, **dead_letter_to(other)}, name=queue)
    for n in range(200):
        ch.publish("", (left, right)[n % 2], "m", wait=False)
    ch.all_confirms()
    eventually(lambda: (ch.depth(left), ch.depth(right)), (1, 1))


def test_rejection_does_not_license_an_endless_overflow_loop(ch, names):
    queue = names.queue()
    ch.queue({"x-max-length": 1, **dead_letter_to(queue)}, name=queue)
    ch.put(queue, "a")
    held = ch.get(queue)
    ch.put(queue, "b")
    ch.reject(held, requeue=False)
    eventually(lambda: ch.depth(queue), 1)
    assert ch.put(queue, "c") == [True]


def test_long_chain_of_overflowing_queues_is_followed_to_its_end(ch, dead):
    queue = dead
    for _ in range(300):
        queue = ch.queue({"x-max-length": 0, **dead_letter_to(queue)})
    ch.put(queue, "m")
    assert len(deaths(ch.take(dead))) == 300


def test_drop_head_dead_letters_keep_their_order(ch, dead):
    bodies = numbered(1000)
    fill(ch, ch.queue({"x-max-length": 10, **dead_letter_to(dead)}), bodies)
    ch.consume(dead, no_ack=True)
    assert receive(ch, 990) == bodies[:990]


def test_dead_letter_is_routed_by_its_hidden_bcc_keys(ch):
    front, graveyard = ch.exchange(), ch.exchange()
    queue = ch.bind(ch.queue({"x-dead-letter-exchange": graveyard}), front, "to")
    targets = [ch.bind(ch.queue(), graveyard, key) for key in ("to", "cc", "bcc")]
    ch.publish(front, "to", "m", headers={"CC": ["cc"], "BCC": ["bcc"]})
    ch.reject(ch.get(queue), requeue=False)
    for letter in map(ch.take, targets):
        assert "BCC" not in letter.headers
        assert letter.headers["x-death"][0]["routing-keys"] == ["to", "cc"]


def test_dead_letter_key_is_used_in_place_of_cc_and_bcc(ch, dead):
    bystander, queue = ch.queue(), ch.queue(dead_letter_to(dead))
    ch.put(queue, "m", headers={"CC": [bystander], "BCC": [bystander]})
    ch.reject(ch.get(queue), requeue=False)
    assert ch.take(dead).text == "m"
    assert ch.drain(bystander) == ["m"]


def test_queue_expiry_counts_from_the_last_consumers_leaving(broker, ch):
    queue = ch.queue({"x-expires": 1000})
    ch.consume(queue, "only")
    time.sleep(1.2)
    ch.put(queue, "still here")
    assert texts(ch.deliveries(1)) == ["still here"]
    with takes_at_least(1000):
        ch.cancel("only")
        # Publishing is the one probe that does not count as use.
        eventually(lambda: ch.put(queue, "probe", mandatory=True) and bool(ch.pending("basic.return")))
    assert not broker.has_queue(queue)
