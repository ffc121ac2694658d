import pytest

from harness import dead_letter_to
from wire import texts

BODIES = ["aaaa", "bbbb", "cc", "d"]


@pytest.mark.parametrize(
    "arguments, kept",
    [
        ({"x-max-length": 2}, ["cc", "d"]),
        ({"x-max-length": 3, "x-overflow": "drop-head"}, ["bbbb", "cc", "d"]),
        ({"x-max-length": 0}, []),
        ({"x-max-length-bytes": 7}, ["bbbb", "cc", "d"]),
        ({"x-max-length-bytes": 0}, []),
        ({"x-max-length": 3, "x-max-length-bytes": 6}, ["cc", "d"]),
    ],
    ids=str,
)
def test_drop_head_keeps_the_newest_and_counts_only_body_bytes(ch, arguments, kept):
    queue = ch.queue(arguments)
    assert ch.put(queue, *BODIES, headers={"padding": "p" * 100}) == [True] * 4
    assert ch.drain(queue) == kept


def test_message_above_the_byte_limit_takes_everything_with_it(ch):
    queue = ch.queue({"x-max-length-bytes": 5})
    ch.put(queue, "a", "too large")
    assert ch.drain(queue) == []


def test_length_zero_still_serves_a_waiting_consumer(ch):
    queue = ch.queue({"x-max-length": 0})
    ch.consume(queue)
    ch.put(queue, "m")
    assert texts(ch.deliveries(1)) == ["m"]


def test_unacked_messages_count_only_once_requeued(ch):
    queue = ch.queue({"x-max-length": 2})
    ch.put(queue, "held")
    held = ch.get(queue)
    ch.put(queue, "a", "b")
    assert ch.depth(queue) == 2
    ch.reject(held, requeue=True)
    assert ch.drain(queue) == ["a", "b"]


@pytest.mark.parametrize("limit", [{"x-max-length": 2}, {"x-max-length-bytes": 2}], ids=str)
def test_reject_publish_nacks_until_there_is_room(ch, limit):
    dead = ch.queue()
    queue = ch.queue({**limit, "x-overflow": "reject-publish", **dead_letter_to(dead)})
    assert ch.put(queue, "a", "b", "c", mandatory=True) == [True, True, False]
    assert ch.get(queue).text == "a"
    assert ch.put(queue, "d", "e") == [True, False]
    assert (ch.drain(queue), ch.drain(dead), ch.inbox) == (["b", "d"], [], [])


def test_reject_publish_is_silent_without_confirms(broker):
    ch = broker.channel()
    queue = ch.queue({"x-max-length": 1, "x-overflow": "reject-publish"})
    ch.put(queue, "a", "b")
    assert ch.drain(queue) == ["a"]


def test_one_full_queue_nacks_a_message_that_the_others_keep(ch):
    exchange = ch.exchange("fanout")
    full = ch.bind(ch.queue({"x-max-length": 1, "x-overflow": "reject-publish"}), exchange)
    roomy = ch.bind(ch.queue(), exchange)
    assert [ch.publish(exchange, "", body) for body in "ab"] == [True, False]
    assert (ch.drain(full), ch.drain(roomy)) == (["a"], ["a", "b"])


def test_reject_publish_dlx_nacks_and_dead_letters_the_newcomer(ch):
    dead = ch.queue()
    queue = ch.queue({"x-max-length": 1, "x-overflow": "reject-publish-dlx", **dead_letter_to(dead)})
    assert ch.put(queue, "a", "b") == [True, False]
    letter = ch.take(dead)
    assert (letter.text, letter.headers["x-first-death-reason"]) == ("b", "maxlen")
    assert ch.drain(queue) == ["a"]
