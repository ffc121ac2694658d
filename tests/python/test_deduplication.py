"""A queue with x-deduplication-window drops a message whose id it has taken within that time."""

import re

import pytest
import requests

from codec import Field
from harness import channel_error
from process import BrokerProcess
from shortcuts import NEVER_MS, receive, takes_at_least
from wire import eventually

WINDOW = {"x-deduplication-window": NEVER_MS}
TYPES = ["classic", "quorum"]


@pytest.fixture
def broker(start_broker):
    return start_broker()


def send(channel, queue, ids, body=None, **properties):
    """Returns the confirms. Each body is its id, unless one is given."""
    for message_id in ids:
        channel.publish("", queue, body or message_id, wait=False, message_id=message_id, delivery_mode=2, **properties)
    return channel.all_confirms()[-len(ids) :]


def metric(broker, name):
    page = requests.get(f"{broker.http_url}/metrics/per-object", auth=("guest", "guest"), timeout=60).text
    return int(re.search(rf"^{name}(?:{{.*}})? (\d+)$", page, re.MULTILINE)[1])


def crash(broker):
    broker.process.kill()
    with broker.process:
        for connection in broker.connections:
            connection.drop()


@pytest.mark.parametrize("kind", TYPES)
def test_duplicates_are_confirmed_counted_and_dropped(broker, ch, kind):
    queue = ch.queue(durable=True, arguments={**WINDOW, "x-queue-type": kind})
    assert all(send(ch, queue, ["a", "b", "a", "a", "c", "b"]))
    assert ch.drain(queue) == ["a", "b", "c"]
    ch.call("queue.purge", queue=queue)
    assert ch.publish("", queue, "again", message_id="a", mandatory=True)
    for properties in [{}, {"message_id": ""}] * 2:
        ch.put(queue, "no id", **properties)
    assert ch.drain(queue) == ["no id"] * 4
    assert "basic.return" not in ch.log

    shown = broker.get(f"/api/queues/%2F/{queue}")
    assert (shown["message_stats"]["deduplicate"], shown["deduplication_ids"]) == (4, 3)
    assert shown["settings"]["deduplication-window"] == NEVER_MS
    assert metric(broker, "leveret_queue_messages_deduplicated_total") == 4
    assert metric(broker, "leveret_messages_deduplicated_total") == 4


def test_each_queue_has_its_own_ids_and_a_new_queue_has_none(ch):
    first, second, plain = ch.queue(arguments=WINDOW), ch.queue(arguments=WINDOW), ch.queue()
    send(ch, first, ["a"])
    for queue in (first, second, plain):
        ch.call("queue.bind", queue=queue, exchange="amq.fanout")
    for body in ("one", "two"):
        assert ch.publish("amq.fanout", "", body, message_id="a")
    assert [ch.drain(queue) for queue in (first, second, plain)] == [["a"], ["one"], ["one", "two"]]
    ch.call("queue.delete", queue=first)
    ch.call("queue.declare", queue=first, arguments=WINDOW)
    send(ch, first, ["a"])
    assert ch.drain(first) == ["a"]


def test_the_window_runs_from_the_original_and_its_memory_comes_back(broker, ch):
    queue = ch.queue(arguments={"x-deduplication-window": 300})
    with takes_at_least(300):
        eventually(lambda: send(ch, queue, ["a"]) and ch.depth(queue) > 1, True)
    eventually(lambda: metric(broker, "leveret_deduplication_memory_bytes"), 0)


def test_a_policy_sets_shortens_and_removes_the_window(broker, ch):
    def set_policy(definition):
        broker.put("/api/policies/%2F/p", {"pattern": ".*", "definition": definition})

    queue, opted_out = ch.queue(), ch.queue(arguments={"x-deduplication-window": 0})
    set_policy({"deduplication-window": 2**63 - 1})
    send(ch, opted_out, ["a", "a"])
    send(ch, queue, ["a", "a"])
    assert (ch.drain(queue), ch.drain(opted_out)) == (["a"], ["a", "a"])
    set_policy({"max-length": 9})
    send(ch, queue, ["a"])
    assert ch.drain(queue) == ["a"]
    set_policy({"deduplication-window": 1})
    eventually(lambda: broker.get(f"/api/queues/%2F/{queue}")["deduplication_ids"], 0)


@pytest.mark.parametrize("value", [-1, "5", Field("l", 2**62)])
def test_a_bad_window_is_refused(ch, value):
    with channel_error(406, "queue.declare"):
        ch.queue({"x-deduplication-window": value})


def test_a_refused_publish_records_no_id_and_a_full_queue_confirms_a_duplicate(ch):
    queue = ch.queue(arguments={**WINDOW, "x-max-length": 1, "x-overflow": "reject-publish"})
    assert send(ch, queue, ["a", "b", "a"]) == [True, False, True]
    assert ch.drain(queue) == ["a"]
    assert send(ch, queue, ["b"]) == [True]
    assert ch.drain(queue) == ["b"]


def test_a_transaction_records_its_ids_at_the_commit(broker, ch):
    queue, tx = ch.queue(durable=True, arguments=WINDOW), broker.channel()
    tx.call("tx.select")
    for ids, end in (("ab", "tx.rollback"), ("aac", "tx.commit"), ("cb", "tx.commit")):
        for message_id in ids:
            tx.publish("", queue, message_id, message_id=message_id, delivery_mode=2)
        tx.call(end)
    assert ch.drain(queue) == ["a", "c", "b"]


def test_dead_letters_and_retries_pass_it_by(ch, names):
    work, wait = names.queue(), names.queue()
    to = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": wait}
    ch.call("queue.declare", queue=work, arguments={**WINDOW, **to, "x-delayed-retry-min": 1})
    back = {**to, "x-dead-letter-routing-key": work, "x-message-ttl": 1}
    ch.call("queue.declare", queue=wait, arguments={**WINDOW, **back})
    ch.consume(work)
    send(ch, work, ["a"])
    for requeue in (False, True, False):
        ch.nack(ch.delivery(), requeue=requeue)
    assert ch.delivery().text == "a"
    send(ch, wait, ["a"], "no dead letter left its id")
    assert receive(ch, 1) == ["no dead letter left its id"]


def test_a_delayed_message_is_checked_when_it_arrives_unless_it_is_a_dead_letter(ch):
    exchange = ch.exchange("x-delayed-message", {"x-delayed-type": "fanout"})
    queue = ch.queue(arguments={**WINDOW, "x-dead-letter-exchange": exchange})
    ch.call("queue.bind", queue=queue, exchange=exchange)
    ch.consume(queue)
    for message_id in "aab":
        ch.publish(exchange, "", message_id, message_id=message_id, headers={"x-delay": 5})
    first, second = ch.delivery(), ch.delivery()
    assert (first.text, second.text) == ("a", "b")
    ch.nack(first, requeue=False)
    assert ch.delivery().text == "a"


@pytest.mark.parametrize("kind", TYPES)
def test_ids_outlast_their_log_files_a_kill_and_a_restart(tmp_path, kind):
    ids = [str(number) for number in range(40)]
    broker = BrokerProcess(tmp_path)
    try:
        ch = broker.channel(confirm=True)
        ch.call("queue.declare", queue="q", durable=True, arguments={**WINDOW, "x-queue-type": kind})
        assert all(send(ch, "q", ids, "x" * 500_000))
        ch.call("queue.purge", queue="q")
        eventually(lambda: any(path.suffix == ".ids" for path in broker.files()), True)
        send(ch, "q", ["last"])
    finally:
        crash(broker)
    for expected in (["last", "new"], []):
        with BrokerProcess(tmp_path) as broker:
            ch = broker.channel(confirm=True)
            assert all(send(ch, "q", [*ids, "last", "new"]))
            assert ch.drain("q") == expected


def test_a_stream_drops_duplicates_without_a_gap_also_after_retention_and_a_kill(tmp_path):
    def wait_for_retention(channel):
        eventually(lambda: channel.depth("s"), 2)

    broker = BrokerProcess(tmp_path)
    try:
        ch = broker.channel(confirm=True)
        ch.queue({**WINDOW, "x-queue-type": "stream", "x-max-length-bytes": 2}, name="s", durable=True)
        assert all(send(ch, "s", "abacdb"))
        assert broker.get("/api/queues/%2F/s")["message_stats"]["deduplicate"] == 2
        wait_for_retention(ch)
    finally:
        crash(broker)
    for _ in range(2):
        with BrokerProcess(tmp_path) as broker:
            ch = broker.channel(confirm=True)
            assert all(send(ch, "s", "aedb"))
            wait_for_retention(ch)
            ch.qos(10)
            ch.consume("s", arguments={"x-stream-offset": "first"})
            got = [ch.delivery() for _ in range(2)]
            assert [(message.headers["x-stream-offset"], message.text) for message in got] == [(3, "d"), (4, "e")]
