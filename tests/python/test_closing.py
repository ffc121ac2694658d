"""What a channel held comes back whole and in order, however it ends."""

import pytest

from codec import method_frame
from shortcuts import fill, numbered, receive
from wire import ConnectionClosed, eventually


@pytest.mark.parametrize("ending", ["channel", "connection", "socket"])
def test_requeued_messages_do_not_go_to_a_consumer_that_closes_with_them(broker, ch, ending):
    queue, holder = ch.queue(), broker.channel()
    ch.put(queue, *numbered(6))
    holder.consume(queue)
    holder.deliveries(6)
    (holder if ending == "channel" else holder.connection.channel()).consume(queue, no_ack=True)
    {"channel": holder.close, "connection": holder.connection.close, "socket": holder.connection.drop}[ending]()
    eventually(lambda: ch.depth(queue), 6)
    assert ch.drain(queue) == numbered(6)


def test_stop_does_not_pass_unacked_messages_to_a_consumer_that_it_closes_next(start_broker):
    broker = start_broker()
    ch, holder, other = broker.channel(confirm=True), broker.channel(), broker.channel()
    queue = ch.queue(durable=True)
    ch.put(queue, *numbered(6), delivery_mode=2)
    holder.consume(queue)
    holder.deliveries(6)
    other.consume(queue, no_ack=True)
    broker.process.terminate()
    assert broker.process.wait(30) == 0
    assert start_broker().channel().drain(queue) == numbered(6)


def test_two_consumers_of_a_closed_channel_give_their_messages_back_in_order(broker, ch):
    queue, holder = ch.queue(), broker.channel()
    holder.consume(queue)
    holder.consume(queue)
    ch.put(queue, *numbered(6))
    holder.deliveries(6)
    ch.consume(queue)
    holder.close()
    assert receive(ch, 6) == numbered(6)


def test_get_that_is_still_waiting_when_its_connection_fails_takes_nothing(broker, ch):
    queue, getter = ch.queue(), broker.channel()
    fill(ch, queue, numbered(3000))
    held = [getter.get(queue) for _ in range(3000)]
    getter.connection.write(
        method_frame(getter.number, "basic.nack", delivery_tag=held[-2].delivery_tag, multiple=True, requeue=True)
        + method_frame(getter.number, "basic.get", queue=queue)
        + method_frame(99, "basic.qos")
    )
    eventually(lambda: ch.depth(queue), 3000)


def test_mandatory_publish_that_races_a_delete_is_kept_or_returned(broker, ch):
    for _ in range(10):
        queue, deleter = ch.queue(durable=True), ch.connection.channel()
        deleter.send("queue.delete", queue=queue, if_empty=True)
        assert ch.publish("", queue, "late", mandatory=True)
        deleter.expect("queue.delete-ok")
        assert ch.expect("basic.return").text == "late"


@pytest.fixture
def unreadable(start_broker):
    """A broker, and a queue of eight messages whose files are gone."""
    broker = start_broker()
    ch = broker.channel(confirm=True)
    queue = ch.queue({"x-queue-mode": "lazy", "x-max-priority": 1}, durable=True)
    fill(ch, queue, numbered(8, size=1_000_000), delivery_mode=2)
    ch.connection.close()
    broker.process.terminate()
    assert broker.process.wait(30) == 0

    broker = start_broker()
    # The first run's segments and log files, whichever of them have the bodies.
    holders = [path for path in broker.files() if path.name.startswith("00000001-")]
    assert holders
    for path in holders:
        # The broker is removing those that have none.
        path.unlink(missing_ok=True)
    return broker, queue


def test_get_of_an_unreadable_page_fails_and_holds_up_no_other_request(unreadable):
    broker, queue = unreadable
    with pytest.raises(ConnectionClosed, match="541.*cannot read its messages"):
        broker.channel().get(queue)
    assert broker.channel().call("queue.delete", queue=queue).message_count == 8


@pytest.mark.parametrize(("ackmode", "left"), [("ack_requeue_false", 8), ("ack_requeue_true", 9)])
def test_http_get_shows_what_it_took_before_an_unreadable_page(unreadable, ackmode, left):
    broker, queue = unreadable
    ch = broker.channel(confirm=True)
    ch.put(queue, "urgent", priority=1)
    got = broker.post(f"/api/queues/%2F/{queue}/get", {"count": 9, "ackmode": ackmode})
    assert [message["payload"] for message in got] == ["urgent"]
    eventually(lambda: ch.depth(queue), left)


def test_get_that_waits_for_an_unreadable_page_does_not_hold_up_a_stop(unreadable):
    broker, queue = unreadable
    ch = broker.channel()
    ch.send("basic.get", queue=queue)
    broker.channel().sync()
    broker.process.terminate()
    assert broker.process.wait(30) == 0
