"""The immediate flag, which RabbitMQ no longer has: deliver now or return with 313."""

from harness import dead_letter_to
from wire import texts


def returns(channel):
    channel.sync()
    return [(message.reply_code, message.text) for message in channel.pending("basic.return")]


def test_message_without_a_consumer_is_returned_whole_before_its_ack(ch, dead):
    queue = ch.queue(dead_letter_to(dead), durable=True)
    assert ch.publish("", queue, "m", immediate=True, message_id="id", delivery_mode=2)
    assert ch.log[-2:] == ["basic.return", "basic.ack"]
    returned = ch.expect("basic.return")
    assert (returned.reply_code, returned.reply_text, returned.routing_key) == (313, "NO_CONSUMERS", queue)
    assert (returned.text, returned.properties["message_id"]) == ("m", "id")
    assert (ch.depth(queue), ch.depth(dead)) == (0, 0)


def test_only_a_consumer_with_room_counts(broker, ch):
    queue, worker = ch.queue(), broker.channel()
    worker.qos(1)
    worker.consume(queue)
    ch.put(queue, "taken", "busy", immediate=True)
    worker.ack(worker.delivery())
    worker.depth(queue)
    ch.put(queue, "free again", immediate=True)
    assert texts(worker.deliveries(1)) == ["free again"]
    assert returns(ch) == [(313, "busy")]


def test_one_taker_among_several_queues_is_enough(broker, ch):
    exchange, worker = ch.exchange("fanout"), broker.channel()
    queues = [ch.bind(broker.channel().queue(), exchange) for _ in range(3)]
    ch.publish(exchange, "", "nobody", immediate=True)
    worker.consume(queues[1])
    ch.publish(exchange, "", "somebody", immediate=True)
    assert texts(worker.deliveries(1)) == ["somebody"]
    assert returns(ch) == [(313, "nobody")]
    assert [ch.depth(queue) for queue in queues] == [0, 0, 0]


def test_unroutable_message_is_returned_once(ch, names):
    ch.put(names.queue(), "mandatory too", immediate=True, mandatory=True)
    ch.put(names.queue(), "immediate only", immediate=True)
    assert returns(ch) == [(312, "mandatory too"), (313, "immediate only")]


def test_delivered_message_is_requeued_like_any_other(broker, ch):
    queue, worker = ch.queue(), broker.channel()
    worker.consume(queue)
    ch.put(queue, "m", immediate=True)
    worker.delivery()
    worker.close()
    assert ch.take(queue).redelivered
    assert returns(ch) == []


def test_transaction_decides_at_commit(broker):
    ch = broker.channel()
    queue = ch.queue()
    ch.call("tx.select")
    ch.put(queue, "m", immediate=True)
    assert returns(ch) == []
    ch.call("tx.commit")
    assert ch.log[-2:] == ["basic.return", "tx.commit-ok"]
    assert returns(ch) == [(313, "m")]
