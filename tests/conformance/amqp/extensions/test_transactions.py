import pytest

from harness import channel_error
from wire import eventually, texts


@pytest.fixture
def tx(broker):
    channel = broker.channel()
    channel.call("tx.select")
    return channel


def test_publishes_appear_on_commit_and_never_after_rollback(ch, tx):
    queue = ch.queue(durable=True)
    tx.put(queue, "rolled back")
    tx.call("tx.rollback")
    tx.put(queue, "a", "b", delivery_mode=2)
    tx.call("tx.select")  # selecting again changes nothing
    assert ch.depth(queue) == 0
    tx.call("tx.commit")
    tx.put(queue, "never committed")
    tx.close()
    assert ch.drain(queue) == ["a", "b"]


def test_only_committed_acks_count(ch, tx):
    queue = ch.queue()
    ch.put(queue, "committed", "not committed")
    tx.ack(tx.get(queue))
    tx.call("tx.commit")
    tx.ack(tx.get(queue))
    tx.close()
    assert [ch.take(queue).text, *ch.drain(queue)] == ["not committed"]


def test_rollback_leaves_deliveries_unacked_without_requeueing(ch, tx):
    queue = ch.queue()
    ch.put(queue, "m")
    message = tx.get(queue)
    tx.ack(message)
    tx.call("tx.rollback")
    tx.reject(message, requeue=True)
    assert tx.depth(queue) == 0
    tx.call("tx.commit")
    eventually(lambda: ch.depth(queue), 1)


def test_ack_frees_a_prefetch_slot_only_on_commit(ch, tx):
    queue = ch.queue()
    ch.put(queue, "a", "b")
    tx.qos(1)
    tx.consume(queue)
    tx.ack(tx.delivery())
    assert tx.deliveries(0) == []
    tx.call("tx.commit")
    assert texts(tx.deliveries(1)) == ["b"]


def test_mandatory_return_arrives_before_commit_ok(tx, names):
    tx.put(names.queue(), "m", mandatory=True)
    tx.call("tx.commit")
    assert tx.log[-2:] == ["basic.return", "tx.commit-ok"]


@pytest.mark.parametrize(
    "first, refused",
    [
        ("basic.qos", "tx.commit"),
        ("basic.qos", "tx.rollback"),
        ("confirm.select", "tx.select"),
        ("tx.select", "confirm.select"),
    ],
)
def test_method_is_refused_in_the_wrong_mode(broker, first, refused):
    ch = broker.channel()
    ch.call(first)
    with channel_error(406, refused):
        ch.call(refused)
