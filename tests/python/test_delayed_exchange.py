"""The x-delayed-message exchange."""

import pytest

from codec import Field
from harness import channel_error, dead_letter_to
from shortcuts import NEVER_MS, deaths, numbered, receive, takes_at_least
from wire import texts


def delayed(ch, kind="direct", arguments=None, **flags):
    return ch.exchange("x-delayed-message", {"x-delayed-type": kind, **(arguments or {})}, **flags)


@pytest.fixture
def route(ch):
    exchange = delayed(ch)
    return exchange, ch.bind(ch.queue(), exchange, "key")


@pytest.mark.parametrize("delay", [200, Field("B", 200), Field("l", 200), "200"], ids=str)
def test_message_waits_and_arrives_with_its_delay_negated(ch, route, delay):
    exchange, queue = route
    with takes_at_least(200):
        assert ch.publish(exchange, "key", "m", headers={"x-delay": delay, "mine": 1}, message_id="id")
        message = ch.take(queue)
    assert (message.exchange, message.routing_key, message.text) == (exchange, "key", "m")
    assert (message.headers, message.properties["message_id"]) == ({"x-delay": -200, "mine": 1}, "id")


@pytest.mark.parametrize("headers", [None, {}, {"x-delay": 0}, {"x-delay": -NEVER_MS}], ids=str)
def test_message_without_a_positive_delay_passes_at_once(ch, route, headers):
    exchange, queue = route
    ch.publish(exchange, "key", "m", headers=headers)
    assert ch.drain(queue) == ["m"]


def test_short_delay_overtakes_a_backlog_of_long_ones(ch, route):
    exchange, queue = route
    for delay in [2**63 - 1, 2**32 + 1, *range(NEVER_MS, NEVER_MS + 10_000)]:
        ch.publish(exchange, "key", "far", wait=False, headers={"x-delay": Field("l", delay)})
    ch.publish(exchange, "key", "near", headers={"x-delay": 50})
    assert (ch.take(queue).text, ch.depth(queue)) == ("near", 0)


def test_equal_delays_keep_publish_order(ch, route):
    exchange, queue = route
    for body in (bodies := numbered(2000)):
        ch.publish(exchange, "key", body, wait=False, headers={"x-delay": 100})
    ch.consume(queue, no_ack=True)
    assert receive(ch, len(bodies)) == bodies


@pytest.mark.parametrize(
    "kind, binding, expected",
    [
        ("direct", ("a.b", None), ["a.b"]),
        ("topic", ("*.c", None), ["a.c"]),
        ("fanout", ("", None), ["a.b", "a.c"]),
        ("headers", ("", {"key": "a.c"}), ["a.c"]),
    ],
)
def test_release_routes_by_the_underlying_type(ch, kind, binding, expected):
    exchange = delayed(ch, kind)
    ch.consume(ch.bind(ch.queue(), exchange, *binding))
    for key in ("a.b", "a.c"):
        ch.publish(exchange, key, key, headers={"x-delay": 20, "key": key})
    assert texts(ch.deliveries(len(expected))) == expected


@pytest.mark.parametrize("kind", [None, 1, "no-such-type", "x-delayed-message"], ids=str)
def test_underlying_type_is_required_and_checked(ch, kind):
    with channel_error(406, "exchange.declare"):
        ch.exchange("x-delayed-message", {} if kind is None else {"x-delayed-type": kind})
    assert "x-delayed-type" in ch.error.text


def test_underlying_type_cannot_be_changed(ch):
    exchange = delayed(ch, "topic")
    assert delayed(ch, "topic", name=exchange) == exchange
    with channel_error(406, "exchange.declare"):
        delayed(ch, "direct", name=exchange)


def test_pending_messages_outlive_their_publisher(broker, ch, route):
    exchange, queue = route
    publisher = broker.channel(confirm=True)
    publisher.publish(exchange, "key", "m", headers={"x-delay": 200})
    publisher.connection.close()
    assert ch.take(queue).text == "m"


def test_pending_messages_go_with_the_exchange(ch):
    exchange, queue = delayed(ch), ch.queue()
    ch.publish(exchange, "key", "old", headers={"x-delay": 200})
    ch.call("exchange.delete", exchange=exchange)
    ch.bind(queue, delayed(ch, name=exchange), "key")
    ch.publish(exchange, "key", "new", headers={"x-delay": 300})
    assert ch.take(queue).text == "new"


def test_queue_named_like_the_exchange_has_nothing_to_do_with_it(broker, ch, names, route):
    exchange, queue = route
    ch.publish(exchange, "key", "m", headers={"x-delay": 200})
    assert not broker.has_queue(exchange)
    names.queues.append(exchange)
    assert ch.depth(ch.queue(name=exchange)) == 0
    assert ch.call("queue.delete", queue=exchange).message_count == 0
    assert ch.take(queue).text == "m"


def test_expiration_starts_at_the_release(ch, dead):
    exchange = delayed(ch)
    queue = ch.bind(ch.queue(dead_letter_to(dead)), exchange)
    with takes_at_least(400):
        ch.publish(exchange, "", "m", headers={"x-delay": 250}, expiration="150")
        assert deaths(ch.take(dead)) == [(queue, "expired", 1)]


def test_unroutable_release_takes_the_alternate_exchange(ch):
    fallback = ch.exchange("fanout")
    queue, exchange = ch.bind(ch.queue(), fallback), delayed(ch, "direct", {"alternate-exchange": fallback})
    with takes_at_least(100):
        ch.publish(exchange, "unbound", "m", headers={"x-delay": 100})
        assert ch.take(queue).text == "m"


def test_delay_applies_behind_an_exchange_binding(ch, route):
    exchange, queue = route
    front = ch.exchange("fanout")
    prompt = ch.bind(ch.queue(), front)
    ch.link(front, exchange)
    ch.publish(front, "key", "far", headers={"x-delay": NEVER_MS})
    ch.publish(front, "key", "near", headers={"x-delay": 50})
    assert ch.drain(prompt) == ["far", "near"]
    assert ch.take(queue).text == "near"


def test_released_message_is_not_delayed_again_when_dead_lettered_back(ch):
    exchange = delayed(ch)
    queue = ch.bind(ch.queue({"x-dead-letter-exchange": exchange}), exchange)
    ch.publish(exchange, "", "m", headers={"x-delay": 20})
    ch.reject(ch.take(queue, no_ack=False), requeue=False)
    assert ch.take(queue).headers["x-delay"] == -20


def test_delay_in_a_transaction_starts_at_commit(broker, ch, route):
    exchange, queue = route
    tx = broker.channel()
    tx.call("tx.select")
    tx.publish(exchange, "key", "rolled back", headers={"x-delay": 1})
    tx.call("tx.rollback")
    tx.publish(exchange, "key", "committed", headers={"x-delay": 200})
    ch.publish(exchange, "key", "timer", headers={"x-delay": 100})
    assert ch.take(queue).text == "timer"
    with takes_at_least(200):
        tx.call("tx.commit")
        assert ch.take(queue).text == "committed"
