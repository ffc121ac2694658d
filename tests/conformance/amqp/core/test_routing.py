"""The default, direct and fanout exchanges, and the ones every vhost starts with."""

import pytest

from harness import channel_error


def test_default_exchange_routes_by_queue_name(app):
    one, two = app.queue(), app.queue()
    app.publish("", one, "m")
    assert (app.drain(one), app.drain(two)) == (["m"], [])


@pytest.mark.parametrize("method", ["exchange.declare", "exchange.delete", "queue.bind", "queue.unbind"])
def test_default_exchange_cannot_be_changed(ch, method):
    fields = {"queue": ch.queue(), "routing_key": "k"} if method.startswith("queue") else {}
    if method == "exchange.declare":
        fields = {"type": "direct", "durable": True}
    with channel_error(403, method):
        ch.call(method, exchange="", **fields)


def test_direct_needs_the_exact_key(app):
    exchange, queue = app.exchange("direct"), app.queue()
    for key in ("usa.weather.news", "usa.#", ""):
        app.bind(queue, exchange, key)
    for key in ("usa.weather.news", "usa.weather", "USA.weather.news", "usa.#", "", "usa.sport"):
        app.publish(exchange, key, key)
    assert app.drain(queue) == ["usa.weather.news", "usa.#", ""]


def test_direct_copies_to_every_queue_bound_with_the_key(app):
    exchange = app.exchange("direct")
    queues = [app.bind(app.queue(), exchange, key) for key in ("pdf_create", "pdf_create", "pdf_log")]
    app.publish(exchange, "pdf_create", "m")
    assert [app.drain(queue) for queue in queues] == [["m"], ["m"], []]


def test_fanout_ignores_keys_and_gives_each_queue_one_copy(app):
    exchange, unbound = app.exchange("fanout"), app.queue()
    queues = [app.bind(app.queue(), exchange, key) for key in ("", "a", "b")]
    app.bind(queues[0], exchange, "again")
    app.publish(exchange, "a", "m")
    assert [app.drain(queue) for queue in queues] == [["m"]] * 3
    assert app.drain(unbound) == []


def test_message_published_before_the_binding_is_dropped(app):
    exchange, queue = app.exchange("fanout"), app.queue()
    app.publish(exchange, "", "early")
    app.bind(queue, exchange)
    app.publish(exchange, "", "late")
    assert app.drain(queue) == ["late"]


@pytest.mark.parametrize(
    "name, type",
    [
        ("amq.direct", "direct"),
        ("amq.fanout", "fanout"),
        ("amq.topic", "topic"),
        ("amq.headers", "headers"),
        ("amq.match", "headers"),
    ],
)
def test_predeclared_exchange(ch, name, type):
    ch.exchange(type, name=name, durable=True)  # equivalent to the existing one, so allowed
    queue = ch.queue()
    ch.bind(queue, name, queue, {"queue": queue})
    ch.publish(name, queue, "m", headers={"queue": queue})
    assert "m" in ch.drain(queue)
