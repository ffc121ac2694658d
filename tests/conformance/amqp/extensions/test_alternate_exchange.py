import pytest

from harness import channel_error


@pytest.mark.parametrize("type", ["direct", "topic", "fanout", "headers"])
def test_only_unroutable_messages_take_the_alternate(app, type):
    alternate = app.exchange("fanout")
    exchange = app.exchange(type, {"alternate-exchange": alternate})
    fallback = app.bind(app.queue(), alternate)
    app.publish(exchange, "hit", "no bindings", mandatory=True, headers={"k": "hit"})
    main = app.bind(app.queue(), exchange, "hit", {"k": "hit"})
    for word in ("hit", "miss"):
        app.publish(exchange, word, word, mandatory=True, headers={"k": word})
    if type == "fanout":
        assert (app.drain(main), app.drain(fallback)) == (["hit", "miss"], ["no bindings"])
    else:
        assert (app.drain(main), app.drain(fallback)) == (["hit"], ["no bindings", "miss"])


def test_chain_is_followed_with_the_original_exchange_and_key(ch):
    last = ch.exchange("topic")
    middle = ch.exchange("direct", {"alternate-exchange": last})
    first = ch.exchange("direct", {"alternate-exchange": middle})
    near, far = ch.bind(ch.queue(), middle, "near"), ch.bind(ch.queue(), last, "#")
    ch.publish(first, "near", "near")
    ch.publish(first, "far", "far")
    message = ch.get(far)
    assert (message.text, message.exchange, message.routing_key) == ("far", first, "far")
    assert (ch.drain(near), ch.drain(far)) == (["near"], [])


def test_missing_or_circular_alternate_leaves_the_message_unroutable(ch, names):
    later = names.exchange()
    exchange = ch.exchange("direct", {"alternate-exchange": later})
    ch.publish(exchange, "k", "missing", mandatory=True)
    ch.exchange("direct", {"alternate-exchange": exchange}, name=later)
    ch.publish(exchange, "k", "circular", mandatory=True)
    queue = ch.bind(ch.queue(), later, "k")
    ch.publish(exchange, "k", "routed", mandatory=True)
    assert [m.text for m in ch.pending("basic.return")] == ["missing", "circular"]
    assert ch.drain(queue) == ["routed"]


def test_a_matching_exchange_binding_counts_as_routed_even_if_it_leads_nowhere(app):
    alternate = app.exchange("fanout")
    exchange = app.exchange("direct", {"alternate-exchange": alternate})
    fallback = app.bind(app.queue(), alternate)
    app.link(exchange, app.exchange("fanout"), "dead end")
    app.publish(exchange, "dead end", "dead end")
    app.publish(exchange, "other", "other")
    assert app.drain(fallback) == ["other"]


def test_alternate_must_be_a_string_and_cannot_be_changed(broker, ch):
    exchange = ch.exchange("direct", {"alternate-exchange": "amq.direct"})
    for name, arguments in [
        (None, {"alternate-exchange": 1}),
        (exchange, {}),
        (exchange, {"alternate-exchange": "amq.topic"}),
    ]:
        with channel_error(406, "exchange.declare"):
            broker.channel().exchange("direct", arguments, name=name)
