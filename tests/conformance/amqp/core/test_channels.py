from codec import method_frame
from harness import channel_error
from wire import eventually, texts


def test_many_channels_share_one_connection(broker, ch):
    queue, connection = ch.queue(), broker.connect()
    numbers = [2047, 256, *range(1, 50)]
    for channel in [connection.channel(number, confirm=True) for number in numbers]:
        channel.put(queue, str(channel.number))
    assert ch.drain(queue) == [str(number) for number in numbers]


def test_channel_error_leaves_the_other_channels_working(ch, names):
    queue, failing = ch.queue(), ch.connection.channel()
    with channel_error(404, "basic.get"):
        failing.get(names.queue())
    ch.put(queue, "m")
    assert ch.drain(queue) == ["m"]


def test_reopened_channel_number_starts_afresh(ch):
    queue = ch.queue()
    ch.put(queue, "a", "b", "c")
    ch.qos(1)
    ch.consume(queue, "tag")
    ch.delivery()
    ch.close()
    again = ch.connection.channel(ch.number)
    again.consume(queue, "tag")
    assert [m.delivery_tag for m in again.deliveries(3)] == [1, 2, 3]
    again.publish("amq.direct", "conformance.nowhere")
    again.sync()
    assert "basic.ack" not in again.log


def test_everything_between_an_error_and_close_ok_is_discarded(broker, ch, names):
    queue, never = ch.queue(), names.queue()
    failing = ch.connection.channel()
    failing.answers_close = False
    failing.send("basic.get", queue=names.queue())
    assert failing.expect("channel.close").reply_code == 404
    failing.put(queue, "discarded")
    failing.send("queue.declare", queue=never)
    failing.send("channel.close-ok")
    reopened = ch.connection.channel(failing.number)
    assert reopened.drain(queue) == []
    assert not broker.has_queue(never)
    assert reopened.inbox == failing.inbox == []


def test_close_crossing_the_brokers_close_is_answered(ch, names):
    failing = ch.connection.channel()
    failing.answers_close = False
    failing.send("basic.get", queue=names.queue())
    failing.expect("channel.close")
    failing.send("channel.close", reply_code=200)
    failing.send("channel.close-ok")
    failing.expect("channel.close-ok")
    assert ch.drain(ch.queue()) == []


def test_publishes_sent_before_a_clean_close_are_kept(broker, ch):
    queue, publisher = ch.queue(), broker.channel()
    bodies = [str(i) for i in range(100)]
    publisher.put(queue, *bodies)
    publisher.close()
    publisher.connection.close()
    ch.consume(queue, no_ack=True)
    assert texts(ch.deliveries(100)) == bodies


def test_half_sent_message_of_a_vanished_client_is_discarded(broker, ch):
    queue, publisher = ch.queue(), broker.channel()
    witness = publisher.queue(exclusive=True)
    publisher.connection.write(b"".join(publisher.frames("", queue, "abcd", chunk=2)[:-1]))
    publisher.connection.drop()
    eventually(lambda: broker.has_queue(witness), False)
    ch.put(queue, "whole")
    assert ch.drain(queue) == ["whole"]


def test_pipelined_requests_are_answered_in_order(broker, names):
    ch, queue = broker.channel(), names.queue()
    ch.connection.write(
        b"".join(
            [
                method_frame(ch.number, "queue.declare", queue=queue),
                method_frame(ch.number, "basic.get", queue=queue),
                method_frame(ch.number, "basic.qos", prefetch_count=1),
                method_frame(ch.number, "queue.delete", queue=queue),
            ]
        )
    )
    ch.expect("queue.delete-ok")
    assert ch.log[1:] == ["queue.declare-ok", "basic.get-empty", "basic.qos-ok", "queue.delete-ok"]


def test_flow_on_is_acknowledged(ch):
    assert ch.call("channel.flow", active=True).active
