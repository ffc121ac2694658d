import time

import pytest

from codec import Field
from harness import dead_letter_to


def S(text):
    return Field("S", text)


@pytest.mark.parametrize(
    "reason, arguments",
    [
        ("rejected", {}),
        ("expired", {"x-message-ttl": 1}),
        ("maxlen", {"x-max-length": 0}),
        ("maxlen", {"x-max-length-bytes": 1}),
    ],
    ids=str,
)
def test_first_death_is_recorded_exactly(ch, reason, arguments):
    dead, exchange = ch.queue(), ch.exchange()
    queue = ch.bind(ch.queue({**arguments, **dead_letter_to(dead)}), exchange, "key")
    ch.publish(exchange, "key", "body", headers={"mine": Field("s", 1)}, message_id="id", priority=3)
    if reason == "rejected":
        ch.reject(ch.get(queue), requeue=False)
    letter = ch.take(dead)
    headers = letter.properties.pop("headers")
    assert (letter.text, letter.properties) == ("body", {"message_id": "id", "priority": 3})
    when = headers["x-death"].value[0].value["time"].value
    assert abs(when - time.time()) < 60
    where = {"queue": S(queue), "reason": S(reason), "exchange": S(exchange)}
    death = {**where, "count": Field("l", 1), "time": Field("T", when), "routing-keys": Field("A", [S("key")])}
    assert headers == {
        "mine": Field("s", 1),
        "x-death": Field("A", [Field("F", death)]),
        **{f"x-{which}-death-{key}": where[key] for which in ("first", "last") for key in where},
    }


def test_expiration_moves_to_original_expiration(ch):
    dead = ch.queue()
    ch.put(ch.queue(dead_letter_to(dead)), "m", expiration="10")
    letter = ch.take(dead)
    assert "expiration" not in letter.properties
    assert letter.typed_headers["x-death"].value[0].value["original-expiration"] == S("10")


def test_retry_loop_counts_per_queue_and_reason_newest_first(ch, names):
    work, exchange = names.queue(), ch.exchange("fanout")
    wait = ch.queue({"x-message-ttl": 10, **dead_letter_to(work)})
    ch.bind(ch.queue(dead_letter_to(wait), name=work), exchange)
    ch.publish(exchange, "", "m")
    for _ in range(3):
        ch.reject(ch.take(work, no_ack=False), requeue=False)
    headers = ch.take(work).headers
    assert [(d["queue"], d["reason"], d["count"]) for d in headers["x-death"]] == [
        (wait, "expired", 3),
        (work, "rejected", 3),
    ]
    fields = ("queue", "reason", "exchange")
    assert [headers[f"x-first-death-{field}"] for field in fields] == [work, "rejected", exchange]
    assert [headers[f"x-last-death-{field}"] for field in fields] == [wait, "expired", ""]
