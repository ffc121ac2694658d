import pytest

from harness import channel_error


def test_redeclaring_keeps_the_bindings(ch):
    exchange = ch.exchange("fanout", durable=True)
    queue = ch.bind(ch.queue(), exchange)
    ch.exchange("fanout", name=exchange, durable=True)
    ch.publish(exchange, "", "m")
    assert ch.drain(queue) == ["m"]


@pytest.mark.parametrize(
    "change", [{"type": "fanout"}, {"durable": True}, {"auto_delete": True}, {"internal": True}], ids=str
)
def test_redeclaring_differently_is_refused(ch, change):
    exchange = ch.exchange("direct")
    with channel_error(406, "exchange.declare"):
        ch.exchange(name=exchange, **change)


def test_passive_declare_checks_only_the_name(ch, names):
    ch.exchange("whatever", name=ch.exchange("direct"), passive=True, durable=True)
    with channel_error(404, "exchange.declare"):
        ch.exchange(name=names.exchange(), passive=True)


def test_unknown_type_is_refused(ch):
    with channel_error(406, "exchange.declare"):
        ch.exchange("no-such-type")


def test_amq_prefix_is_reserved(broker, names):
    with channel_error(403, "exchange.declare"):
        broker.channel().exchange(name=names.exchange("amq.{}"))
    with channel_error(403, "exchange.delete"):
        broker.channel().call("exchange.delete", exchange="amq.match")


def test_delete_forgets_bindings_and_allows_new_properties(ch):
    exchange = ch.exchange("direct")
    queue = ch.bind(ch.queue(), exchange, "k")
    ch.publish(exchange, "k", "before")
    ch.call("exchange.delete", exchange=exchange)
    ch.call("exchange.delete", exchange=exchange)  # a missing exchange is no error
    ch.exchange("fanout", name=exchange, durable=True)
    ch.publish(exchange, "k", "after")
    assert ch.drain(queue) == ["before"]


def test_delete_if_unused(broker, ch):
    exchange = ch.exchange()
    queue = ch.bind(ch.queue(), exchange)
    with channel_error(406, "exchange.delete"):
        broker.channel().call("exchange.delete", exchange=exchange, if_unused=True)
    ch.unbind(queue, exchange)
    ch.call("exchange.delete", exchange=exchange, if_unused=True)
    assert not broker.has_exchange(exchange)


def test_publishing_to_a_deleted_exchange_closes_the_channel(broker, ch):
    exchange = ch.exchange()
    assert ch.publish(exchange, "k")
    broker.channel().call("exchange.delete", exchange=exchange)
    with channel_error(404, "basic.publish"):
        ch.publish(exchange, "k")
