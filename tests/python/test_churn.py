"""Things that come and go leave nothing behind."""

import os
import resource
from contextlib import suppress
from functools import partial

import pytest

from process import MB
from shortcuts import NEVER_MS, fill, numbered, pipeline, reset
from wire import ChannelClosed, ConnectionClosed, Disconnected, eventually

BATCH = 250
STRETCHES = 8
# Between two reactors each declare waits for a thread to wake, which takes long on a busy machine.
CYCLES = 10_000 if os.environ.get("LEVERET_CORES") else 100_000


def assert_flat_memory(broker, churn_batch, batches):
    """A leak shows in every stretch of the run, and a thread that fell behind for a moment in only some.

    Over 100,000 cycles, a leak of 16 bytes in each breaks this.
    """
    growths = []
    for stretch in range(STRETCHES):
        before = broker.resident_bytes()
        for batch in range(stretch * batches // STRETCHES, (stretch + 1) * batches // STRETCHES):
            churn_batch(batch)
        growths.append(broker.resident_bytes() - before)
    assert min(growths) < MB // STRETCHES, growths
    # A table that leaks grows in steps.
    assert sum(growths) < 16 * MB, growths


def life_of(queue, ending):
    declare = {"queue": queue, "no_wait": True}
    bind = ("queue.bind", {**declare, "exchange": "amq.topic", "routing_key": f"{queue}.#"})
    if ending == "delete":
        timers = {"x-expires": NEVER_MS, "x-message-ttl": NEVER_MS}
        return [("queue.declare", {**declare, "exclusive": True, "arguments": timers}), bind, ("queue.delete", declare)]
    if ending == "last cancel":
        consumer = {"consumer_tag": queue, "no_wait": True}
        start = [("queue.declare", {**declare, "auto_delete": True}), bind]
        return [*start, ("basic.consume", {**declare, **consumer}), ("basic.cancel", consumer)]
    return [("queue.declare", {**declare, "exclusive": True, "arguments": {"x-expires": 1}})]


def test_memory_is_flat_over_short_lived_queues_however_they_end(start_broker):
    broker = start_broker()
    ch = broker.channel()

    def churn(batch):
        ending = ("delete", "last cancel", "expiry")[batch % 3]
        pipeline(ch, [method for n in range(BATCH) for method in life_of(f"q{batch}-{n}", ending)])

    assert_flat_memory(broker, churn, CYCLES // BATCH)


def test_memory_is_flat_on_a_channel_that_uses_short_lived_queues(start_broker):
    broker = start_broker()
    ch = broker.channel()

    def churn(batch):
        queues = [f"q{batch}-{n}".ljust(200, "x") for n in range(BATCH)]
        pipeline(ch, [("queue.declare", {"queue": queue, "no_wait": True}) for queue in queues])
        for queue in queues:
            ch.put(queue, "taken", "left", expiration=str(NEVER_MS))
            ch.send("basic.get", queue=queue)
        ch.ack([ch.expect("basic.get-ok") for _ in queues][-1], multiple=True)
        pipeline(ch, [("queue.delete", {"queue": queue, "no_wait": True}) for queue in queues])

    assert_flat_memory(broker, churn, CYCLES // 5 // BATCH)


def test_memory_is_flat_over_requeued_and_purged_messages(start_broker):
    broker = start_broker()
    ch = broker.channel()
    queue = ch.queue({"x-delivery-limit": 5, "x-max-priority": 3})

    def churn(_):
        fill(ch, queue, numbered(BATCH), expiration=str(NEVER_MS))
        tag = ch.consume(queue)
        last = [ch.delivery() for _ in range(BATCH)][-1]
        ch.cancel(tag)
        ch.nack(last, requeue=True, multiple=True)
        assert ch.call("queue.purge", queue=queue).message_count == BATCH

    assert_flat_memory(broker, churn, CYCLES // BATCH)


def test_purge_gives_back_the_bytes_of_requeued_messages(ch):
    queue = ch.queue({"x-max-length-bytes": 8, "x-overflow": "reject-publish"})
    for _ in range(3):
        assert ch.put(queue, "1234", "5678") == [True, True]
        ch.nack(ch.get(queue), requeue=True)
        assert ch.call("queue.purge", queue=queue).message_count == 2


def test_late_clean_up_spares_an_exclusive_queue_declared_again(broker, names):
    queue, owner = names.queue(), broker.channel()
    owner.queue(name=queue, exclusive=True)

    def claim(connection):
        try:
            return connection.channel().queue(name=queue, exclusive=True)
        except ChannelClosed as error:
            assert error.code == 405

    for _ in range(30):
        successor = broker.channel(confirm=True)
        reset(owner.connection)
        eventually(partial(claim, successor.connection), queue)
        successor.put(queue, "m")
        assert successor.drain(queue) == ["m"]
        owner = successor


def test_durable_queues_leave_no_files_or_descriptors(start_broker):
    broker = start_broker()
    ch = broker.channel(confirm=True)

    def churn(count):
        for _ in range(count):
            queue = ch.bind(ch.queue({"x-queue-mode": "lazy"}, durable=True), "amq.fanout")
            fill(ch, queue, numbered(10, size=1000), delivery_mode=2)
            ch.call("queue.delete", queue=queue)

    churn(5)
    files, descriptors = len(broker.files()), broker.descriptors()
    churn(60)
    # The log may have grown by a file or two.
    eventually(lambda: len(broker.files()) <= files + 5 and broker.descriptors() <= descriptors + 5)


def test_repeated_declares_and_binds_write_nothing(start_broker):
    broker = start_broker()
    ch = broker.channel()

    def declare_and_look():
        ch.bind(ch.queue(name="q", durable=True), ch.exchange(name="x", durable=True), "key")
        return {path: path.stat().st_mtime_ns for path in broker.files()}

    def twenty_repeats_change_nothing():
        # A file may come or go under us while the broker is still preparing its log.
        with suppress(FileNotFoundError):
            before = declare_and_look()
            return all(declare_and_look() == before for _ in range(20))

    eventually(twenty_repeats_change_nothing)


@pytest.mark.parametrize("durable", [False, True], ids=["transient", "durable"])
def test_thousands_of_auto_delete_queues_go_with_their_connection(start_broker, durable):
    broker = start_broker()
    owner, ch = broker.channel(), broker.channel(confirm=True)
    ch.exchange("fanout", name="all", auto_delete=True)
    for batch in range(40):
        methods = []
        for n in range(50):
            queue = {"queue": f"q{batch}-{n}", "no_wait": True}
            methods += [("queue.declare", {**queue, "auto_delete": True, "durable": durable})]
            methods += [("queue.bind", {**queue, "exchange": "all"}), ("basic.consume", queue)]
        pipeline(owner, methods)
    owner.connection.drop()
    eventually(lambda: broker.has_exchange("all"), False)
    eventually(lambda: broker.has_queue("q39-49"), False)


def test_health_probes_leave_no_descriptors_and_no_log(start_broker):
    broker = start_broker()
    broker.channel().sync()
    descriptors, log = broker.descriptors(), broker.log()
    for n in range(500):
        probe = broker.socket()
        reset(probe) if n % 2 else probe.drop()
    broker.channel().sync()
    eventually(lambda: broker.descriptors() <= descriptors + 5)
    assert broker.log().count("\n") - log.count("\n") < 10


def test_unfinished_handshakes_time_out(broker):
    silent, greeted, logged_in = broker.socket(), broker.socket(), broker.socket()
    greeted.greet()
    logged_in.greet()
    logged_in.log_in()
    for connection in (silent, greeted, logged_in):
        connection.socket.settimeout(90)
        with pytest.raises((Disconnected, ConnectionClosed)):
            connection.pump()


def test_accepting_resumes_after_descriptors_run_out(start_broker):
    broker = start_broker()
    ch = broker.channel(confirm=True)
    queue, (soft, hard) = ch.queue(), resource.prlimit(broker.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(broker.process.pid, resource.RLIMIT_NOFILE, (3, hard))
    waiting = broker.socket()
    eventually(lambda: "cannot accept" in broker.log())
    ch.put(queue, "still serving")
    assert ch.drain(queue) == ["still serving"]
    resource.prlimit(broker.process.pid, resource.RLIMIT_NOFILE, (soft, hard))
    waiting.greet()
    assert broker.log().count("\n") < 20
