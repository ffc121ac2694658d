import pytest

from harness import channel_error
from wire import eventually


def test_declare_reports_ready_messages_and_consumers(ch):
    queue = ch.queue(durable=True)
    ch.put(queue, "a", "b", "c", delivery_mode=2)
    ch.qos(1)
    ch.consume(queue)
    ch.delivery()
    reply = ch.call("queue.declare", queue=queue, durable=True)
    assert (reply.queue, reply.message_count, reply.consumer_count) == (queue, 2, 1)


@pytest.mark.parametrize("flag", ["durable", "auto_delete"])
def test_redeclaring_with_another_flag_is_refused_until_deleted(broker, ch, flag):
    queue = ch.queue()
    with channel_error(406, "queue.declare"):
        broker.channel().queue(name=queue, **{flag: True})
    ch.call("queue.delete", queue=queue)
    assert ch.queue(name=queue, **{flag: True}) == queue


def test_passive_declare_checks_only_the_name(broker, ch, names):
    queue, missing = ch.queue(), names.queue()
    assert ch.queue({"x-max-length": 1}, name=queue, passive=True, durable=True) == queue
    with channel_error(404, "queue.declare"):
        ch.queue(name=missing, passive=True)
    assert not broker.has_queue(missing)


def test_server_named_queues_are_distinct_and_usable(ch):
    one, two = [ch.queue(name="", durable=True, exclusive=True) for _ in range(2)]
    assert one != two and one.startswith("amq.gen-")
    ch.put(one, "m")
    assert (ch.drain(one), ch.drain(two)) == (["m"], [])


def test_amq_prefix_is_reserved(ch, names):
    with channel_error(403, "queue.declare"):
        ch.queue(name=names.queue("amq.{}"))


@pytest.mark.parametrize(
    "pattern", ["_{} 9/:%#*", "9キュー큐ğ{}", "{}" + "n" * 243], ids=["punctuation", "utf-8", "255 bytes"]
)
def test_a_queue_and_an_exchange_may_share_any_name(ch, names, pattern):
    name = ch.queue(name=names.queue(pattern))
    names.exchanges.append(name)
    ch.bind(name, ch.exchange(name=name), name)
    ch.publish(name, name, "m")
    message = ch.get(name)
    assert (message.exchange, message.routing_key) == (name, name)


def test_error_about_a_long_name_still_fits_the_reply_text(ch, names):
    with channel_error(404, "queue.declare"):
        ch.queue(name=names.queue("{}" + "n" * 243), passive=True)


def test_empty_name_means_the_queue_last_declared_on_the_channel(broker, ch):
    earlier, last = ch.queue(), ch.queue()
    ch.connection.channel().queue()
    ch.put(last, "a", "b", "c")
    assert ch.get("", no_ack=True).text == "a"
    assert ch.call("queue.purge", queue="").message_count == 2
    ch.consume("")
    ch.put(last, "d")
    assert ch.delivery().text == "d"
    ch.call("queue.delete", queue="")
    assert (broker.has_queue(earlier), broker.has_queue(last)) == (True, False)


def test_empty_name_and_empty_key_bind_by_queue_name(ch):
    exchange, queue = ch.exchange("direct"), ch.queue()
    ch.bind("", exchange, "")
    ch.publish(exchange, "", "empty key")
    ch.publish(exchange, queue, "name as key")
    assert ch.drain(queue) == ["name as key"]


def test_empty_name_before_any_declare_is_refused(ch):
    with channel_error(404, "basic.get"):
        ch.get("")


def test_plain_transient_queue_outlives_its_connection(broker):
    owner = broker.channel(confirm=True)
    queue, witness = owner.queue(), owner.queue(exclusive=True)
    owner.put(queue, "m")
    owner.connection.close()
    eventually(lambda: broker.has_queue(witness), False)
    assert broker.channel().drain(queue) == ["m"]
