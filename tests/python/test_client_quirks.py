"""What particular clients send or look for."""

import re
import struct

import pytest

from codec import HEARTBEAT, Field, frame, plain
from harness import channel_error, connection_error
from shortcuts import NEVER_MS, handshake
from wire import ConnectionClosed, Disconnected, texts


def test_server_names_itself_with_a_version_that_clients_can_parse(broker):
    properties = plain(broker.socket().greet().properties)
    assert properties["product"] == "Leveret"
    assert re.fullmatch(r"\d+(\.\d+)+", properties["version"])


def test_frame_max_of_4096_carries_large_bodies(broker):
    ch, body = broker.channel(confirm=True, frame_max=4096), bytes(range(256)) * 100
    queue = ch.queue()
    ch.put(queue, body)
    assert ch.get(queue).body == body


def test_login_may_be_larger_than_the_frames_after_it(broker):
    connection = handshake(broker.socket(), {"token": "t" * 7000}, frame_max=4096)
    assert connection.channel().queue(name="", exclusive=True).startswith("amq.gen-")


def test_zero_in_tune_ok_sets_no_limit_of_the_clients_own(broker):
    ch = handshake(broker.socket(), {}, frame_max=0, channel_max=0).channel(2000, confirm=True)
    queue = ch.queue()
    ch.put(queue, bytes(300_000), chunk=100_000)
    assert ch.get(queue).body == bytes(300_000)


@pytest.mark.parametrize("product, extra", [("py-amqp", ["b", "c"]), ("another client", [])])
def test_new_prefetch_reaches_running_consumers_of_py_amqp_only(broker, ch, product, extra):
    queue, worker = ch.queue(), handshake(broker.socket(), {"product": product}).channel()
    ch.put(queue, *"abcd")
    worker.qos(1)
    worker.consume(queue)
    worker.deliveries(1)
    worker.qos(3)
    assert texts(worker.deliveries(len(extra))) == extra


def test_py_amqp_can_lower_its_prefetch_again(broker, ch):
    queue, worker = ch.queue(), handshake(broker.socket(), {"product": "py-amqp"}).channel()
    ch.put(queue, *"abcde")
    worker.qos(3)
    worker.consume(queue)
    held = worker.deliveries(3)
    worker.qos(1)
    worker.ack(held[1], multiple=True)
    worker.deliveries(0)
    worker.ack(held[2])
    assert texts(worker.deliveries(1)) == ["d"]


def test_global_prefetch_is_not_hoarded_by_idle_queues(broker, ch):
    queues = [broker.channel().queue() for _ in range(4)]
    ch.qos(1, global_=True)
    for queue in queues:
        ch.consume(queue)
    for queue in queues + queues[::-1]:
        ch.put(queue, "a", "b")
        for _ in range(2):
            (message,) = ch.deliveries(1)
            assert message.routing_key == queue
            ch.ack(message)


def test_global_prefetch_slots_come_back_from_a_deleted_queue(broker, ch):
    doomed, other = broker.channel().queue(), broker.channel().queue()
    ch.put(doomed, *"abc")
    ch.qos(2, global_=True)
    ch.consume(doomed)
    held = ch.deliveries(2)
    ch.consume(other)
    ch.call("queue.delete", queue=doomed)
    ch.ack(held[1], multiple=True)
    ch.put(other, *"xyz")
    assert texts(ch.deliveries(2)) == ["x", "y"]


def test_consumer_prefetch_lifts_an_earlier_global_one_only(ch):
    queue = ch.queue()
    ch.put(queue, *"abcdef")
    ch.qos(1, global_=True)
    ch.qos(3)
    ch.consume(queue)
    held = ch.deliveries(3)
    ch.qos(2, global_=True)
    ch.ack(held[2], multiple=True)
    assert texts(ch.deliveries(2)) == ["d", "e"]


def test_header_of_amqp_0_9_is_answered(broker):
    connection = broker.socket()
    connection.write(b"AMQP\x01\x01\x00\x09")
    assert plain(connection.control.expect("connection.start").properties)["product"] == "Leveret"


def test_empty_alternate_exchange_is_none(ch):
    queue = ch.queue()
    ch.publish(ch.exchange(arguments={"alternate-exchange": ""}), queue, "m", mandatory=True)
    assert (ch.expect("basic.return").text, ch.depth(queue)) == ("m", 0)


def test_header_of_bytes_matches_a_binding_of_text(ch):
    exchange = ch.exchange("headers")
    queue = ch.bind(ch.queue(), exchange, arguments={"kind": "order"})
    ch.publish(exchange, "", "m", headers={"kind": Field("x", b"order")})
    assert ch.drain(queue) == ["m"]


def test_key_order_and_consumer_timeout_do_not_break_equivalence(ch):
    queue = ch.queue({"x-max-length": 5, "x-message-ttl": NEVER_MS, "x-consumer-timeout": NEVER_MS})
    assert ch.queue({"x-message-ttl": NEVER_MS, "x-max-length": 5}, name=queue) == queue


def test_changed_dead_letter_key_breaks_equivalence_and_is_named(ch):
    queue = ch.queue({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "a"})
    with channel_error(406, "queue.declare"):
        ch.queue({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "b"}, name=queue)
    assert "x-dead-letter-routing-key" in ch.error.text and queue in ch.error.text


def test_false_and_zero_are_values(ch):
    queue = ch.queue({"x-single-active-consumer": False, "x-max-priority": 0})
    first, second = ch.consume(queue), ch.consume(queue)
    ch.put(queue, "a", "b", priority=9)
    assert {message.consumer_tag for message in ch.deliveries(2)} == {first, second}

    weightless = ch.queue({"x-max-length-bytes": Field("b", 0)})
    ch.put(weightless, "dropped", "")
    assert ch.drain(weightless) == [""]


def test_heartbeat_on_a_channel_is_a_protocol_error(broker):
    connection = broker.channel().connection
    connection.write(frame(HEARTBEAT, 1, b""))
    with pytest.raises(ConnectionClosed, match="^(501|505) "):
        connection.wait_for_close()


def amqplain(key, value):
    return bytes([len(key)]) + key + b"S" + struct.pack(">I", len(value)) + value


@pytest.mark.parametrize(
    "mechanism, response",
    [
        ("AMQPLAIN", amqplain(b"LOGIN", b"guest")),
        ("AMQPLAIN", amqplain(b"PASSWORD", b"guest")),
        ("AMQPLAIN", amqplain(b"LOGIN", b"guest")[:-2]),
        ("AMQPLAIN", b"\x05LOGINt\x01" + amqplain(b"PASSWORD", b"guest")),
        ("PLAIN", b"guest"),
        ("PLAIN", b"\0guest"),
        ("NO-SUCH-MECHANISM", b"\0guest\0guest"),
    ],
)
def test_malformed_login_is_refused(broker, ch, mechanism, response):
    with pytest.raises((Disconnected, ConnectionClosed)):
        broker.connect(mechanism=mechanism, response=response)
    ch.sync()


def test_pausing_a_channel_is_refused(ch):
    with connection_error(540, "channel.flow"):
        ch.call("channel.flow", active=False)


def test_secret_can_be_updated(broker):
    channel = broker.pika_channel()
    channel.connection.update_secret("guest", "rotation")
    assert channel.queue_declare("", exclusive=True).method.queue


def test_exclusive_queues_are_gone_before_close_ok(broker, names):
    queue, owners = names.queue(), [broker.channel() for _ in range(20)]
    for owner in owners:
        assert owner.queue(name=queue, exclusive=True) == queue
        owner.connection.close()


def test_every_kind_of_route_together_gives_one_copy(ch):
    front, left, right = ch.exchange("topic"), ch.exchange("fanout"), ch.exchange()
    queue = ch.queue()
    for key in ("a", "b", "#"):
        ch.bind(queue, front, key)
        ch.link(front, left, key)
    ch.link(left, right)
    ch.link(right, front, "c")
    ch.bind(ch.bind(queue, left), right, "c")
    ch.publish(front, "a", "routed", headers={"CC": ["b", "a"], "BCC": ["c"]})
    ch.put(queue, "by name", headers={"CC": [queue], "BCC": [queue]})
    assert ch.drain(queue) == ["routed", "by name"]


def test_reply_address_named_twice_gets_one_copy(broker, ch):
    requests, caller = ch.queue(), broker.channel()
    caller.consume("amq.rabbitmq.reply-to", no_ack=True)
    caller.put(requests, "ping", reply_to="amq.rabbitmq.reply-to")
    address = ch.take(requests).properties["reply_to"]
    ch.put(address, "pong", headers={"CC": [address]})
    ch.put(address, "end")
    assert texts(caller.deliveries(2)) == ["pong", "end"]
