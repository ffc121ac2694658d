from harness import channel_error, connection_error
from wire import eventually, texts


def test_get_describes_the_message_and_what_is_left(ch):
    exchange = ch.exchange("topic")
    queue = ch.bind(ch.queue(), exchange, "#")
    ch.publish(exchange, "a.b", "first")
    ch.publish(exchange, "c", "second")
    gets = [ch.get(queue), ch.get(queue)]
    assert [(m.text, m.exchange, m.routing_key, m.redelivered, m.message_count) for m in gets] == [
        ("first", exchange, "a.b", False, 1),
        ("second", exchange, "c", False, 0),
    ]
    assert ch.get(queue) is None


def test_consume_ok_comes_first_and_then_the_backlog_in_order(broker, ch):
    queue, consumer = ch.queue(), broker.channel()
    ch.put(queue, "a", "b")
    assert consumer.consume(queue, "mine") == "mine"
    ch.put(queue, "c")
    assert [(m.text, m.consumer_tag, m.exchange, m.routing_key, m.redelivered) for m in consumer.deliveries(3)] == [
        (text, "mine", "", queue, False) for text in "abc"
    ]
    assert consumer.log[1:3] == ["basic.consume-ok", "basic.deliver"]


def test_delivery_tags_count_per_channel_across_get_and_consume(ch):
    one, two, other = ch.queue(), ch.queue(), ch.connection.channel()
    ch.put(one, "a", "b", "c")
    ch.put(two, "d")
    assert ch.get(one, no_ack=True).delivery_tag == 1
    assert other.get(one).delivery_tag == 1
    ch.consume(two)
    assert ch.delivery().delivery_tag == 2
    assert ch.get(one).delivery_tag == 3


def test_consumers_take_turns(ch):
    queue = ch.queue()
    tags = [ch.consume(queue) for _ in range(3)]
    assert len(set(tags)) == 3 and all(tags)
    ch.put(queue, *"012345678")
    order = [m.consumer_tag for m in sorted(ch.deliveries(9), key=lambda m: m.text)]
    assert set(order[:3]) == set(tags) and order == order[:3] * 3


def test_reusing_a_consumer_tag_on_one_channel_closes_the_connection(ch):
    queue = ch.queue()
    ch.consume(queue, "tag")
    ch.connection.channel().consume(queue, "tag")
    with connection_error(530, "basic.consume"):
        ch.consume(queue, "tag")


def test_cancel_stops_deliveries_but_leaves_messages_unacked(ch):
    queue = ch.queue()
    ch.put(queue, "acked late", "requeued late")
    tag = ch.consume(queue)
    first, second = ch.deliveries(2)
    assert ch.cancel(tag) == tag
    ch.put(queue, "after")
    assert (ch.deliveries(0), ch.depth(queue), ch.consumers(queue)) == ([], 1, 0)
    ch.ack(first)
    ch.reject(second, requeue=True)
    assert ch.drain(queue) == ["requeued late", "after"]


def test_nothing_is_delivered_after_cancel_ok(ch):
    queue, bodies = ch.queue(), [str(i) for i in range(300)]
    ch.put(queue, *bodies, wait=False)
    ch.all_confirms()
    ch.cancel(ch.consume(queue, no_ack=True))
    left = ch.drain(queue)
    assert "basic.deliver" not in ch.log[ch.log.index("basic.cancel-ok") :]
    assert texts(ch.pending("basic.deliver")) + left == bodies


def test_cancelling_an_unknown_tag_is_no_error(ch):
    assert ch.cancel("never used") == "never used"


def test_no_ack_deliveries_are_gone_for_good(broker, ch):
    queue, consumer = ch.queue(), broker.channel()
    ch.put(queue, "got", "consumed")
    consumer.get(queue, no_ack=True)
    consumer.consume(queue, no_ack=True)
    consumer.delivery()
    consumer.close()
    assert ch.drain(queue) == []


def test_exclusive_consumer_keeps_others_out_until_it_leaves(broker, ch):
    queue = ch.queue()
    tag = ch.consume(queue, exclusive=True)
    with channel_error(403, "basic.consume"):
        ch.connection.channel().consume(queue)
    ch.cancel(tag)
    assert broker.channel().consume(queue, "next") == "next"


def test_exclusive_consumer_needs_an_unused_queue(broker, ch):
    queue = ch.queue()
    ch.consume(queue)
    with channel_error(403, "basic.consume"):
        broker.channel().consume(queue, exclusive=True)


def test_deleting_a_queue_cancels_its_consumers(broker, ch):
    queue = ch.queue()
    ch.consume(queue, "tag")
    broker.channel().call("queue.delete", queue=queue)
    cancel = ch.expect("basic.cancel")
    assert (cancel.consumer_tag, cancel.no_wait) == ("tag", True)
    assert ch.consume(ch.queue(), "tag") == "tag"


def test_cancel_notice_goes_only_to_clients_that_ask_for_it(broker, ch):
    queue, old_client = ch.queue(), broker.channel(capabilities={})
    old_client.consume(queue)
    ch.consume(queue)
    ch.call("queue.delete", queue=queue)
    ch.expect("basic.cancel")
    old_client.deliveries(0)
    assert old_client.inbox == []


def test_consumers_of_a_vanished_client_are_removed(broker, ch):
    queue, consumer = ch.queue(), broker.channel()
    consumer.consume(queue, exclusive=True)
    consumer.connection.drop()
    eventually(lambda: ch.consumers(queue), 0)
