"""Memory and disk alarms: who is blocked, what a blocked connection may still do, and how it ends."""

import os
import re
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pytest
import requests

from codec import method_frame
from process import MB, TIGHT_LIMIT
from shortcuts import fill, numbered, reset
from wire import CAPABILITIES, eventually

TOLD = {**CAPABILITIES, "connection.blocked": True}
BALLAST = 1024 * MB


class Disk:
    """A data directory whose file system can be taken below the broker's free-space limit and back.

    It is in shared memory where there is room, because little else changes the free space there.
    """

    def __init__(self, folder):
        self.data_dir, self.ballast = folder / "data", folder / "ballast"
        self.config = f"disk_free_limit = {shutil.disk_usage(folder).free - BALLAST * 2 // 3}\n"

    def fill(self):
        with self.ballast.open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, BALLAST)

    def free(self):
        self.ballast.unlink()


@pytest.fixture
def disk():
    roomy = shutil.disk_usage("/dev/shm").free > 2 * BALLAST
    with tempfile.TemporaryDirectory(dir="/dev/shm" if roomy else None) as folder:
        yield Disk(Path(folder))


@pytest.fixture
def broker(disk, start_broker):
    return start_broker(data_dir=disk.data_dir, config=disk.config + TIGHT_LIMIT)


def publisher(broker, **options):
    return broker.channel(confirm=True, capabilities=TOLD, **options)


def notices(ch):
    return [name for name in ch.connection.control.log if name.endswith("blocked")]


def publish_until_blocked(ch, queue="", body=""):
    """Returns the reason. Publishes one message at a time, so at most one is left waiting."""
    control, deadline = ch.connection.control, time.monotonic() + 30
    while not control.pending("connection.blocked"):
        assert time.monotonic() < deadline, "the connection was never blocked"
        ch.publish("", queue, body, wait=False)
        ch.send("basic.qos")
        ch.wait(lambda: ch.pending("basic.qos-ok") or control.pending("connection.blocked"))
        ch.inbox = [event for event in ch.inbox if event.name != "basic.qos-ok"]
        time.sleep(0.001)
    return control.expect("connection.blocked").reason


def hoard_memory(broker):
    """Raises the memory alarm with an open transaction, which cannot go to disk. Returns its connection."""
    hoarder = broker.channel(capabilities=TOLD)
    queue = hoarder.queue(exclusive=True)
    hoarder.call("tx.select")
    assert "memory" in publish_until_blocked(hoarder, queue, bytes(100_000))
    return hoarder.connection


def test_publishing_resumes_in_order_when_space_returns(broker, disk):
    ch, observer = publisher(broker), broker.channel()
    queue = ch.queue(durable=True)
    disk.fill()
    assert "disk" in publish_until_blocked(ch)
    for body in (bodies := numbered(100)):
        ch.publish("", queue, body, wait=False, delivery_mode=2)
    time.sleep(0.2)
    assert observer.depth(queue) == 0
    disk.free()
    assert all(ch.all_confirms())
    assert notices(ch) == ["connection.blocked", "connection.unblocked"]
    assert ch.drain(queue) == bodies


def test_memory_alarm_ends_when_the_memory_is_given_back(broker):
    ch = publisher(broker)
    hoarder = hoard_memory(broker)
    assert "memory" in publish_until_blocked(ch)
    reset(hoarder)
    ch.connection.control.expect("connection.unblocked")
    assert all(ch.all_confirms())


def memory(broker):
    return broker.get(f"/api/nodes/{broker.get('/api/overview')['node']}/memory")["memory"]


def test_memory_alarm_says_who_holds_the_memory(broker):
    ch = broker.channel(confirm=True)
    ch.put(ch.queue(name='a"\tb', durable=True), "m")
    address = "{}:{}".format(*hoard_memory(broker).socket.getsockname())
    summary = re.compile(
        r"low on memory; largest accounts: [^;]*transactions \d+\.\d MiB[^;]*; "
        + re.escape(r'largest queues: "a\"\tb" in vhost "/" ')
        + rf'[^;]*; largest connections: "{address} -> {broker.address}" of user "guest" \d+\.\d MiB'
    )
    eventually(lambda: bool(summary.search(broker.log())))
    eventually(lambda: bool(summary.match(broker.get("/api/health/checks/alarms").get("reason", ""))))
    breakdown = memory(broker)
    assert breakdown["connection_channels"] == breakdown["accounts"]["transactions"] > 10 * MB


def test_health_check_names_queues_only_to_monitoring_users(start_broker):
    broker = start_broker(config="memory_limit = 1")
    broker.channel()
    broker.put("/api/users/plain", {"password": "p", "tags": "management"})

    def reason(*login):
        return requests.get(broker.http_url + "/api/health/checks/alarms", auth=login, timeout=60).json()["reason"]

    eventually(lambda: "largest connections" in reason("guest", "guest"))
    eventually(lambda: bool(re.fullmatch("low on memory; largest accounts: [^;]*", reason("plain", "p"))))


@pytest.mark.parametrize("size", [1, 100_000])
def test_memory_alarm_ends_when_only_freed_memory_is_left(broker, size):
    """Small messages that stay are allocated among those that go, which is the hard case for an allocator."""
    hoarder, keeper = broker.channel(capabilities=TOLD), broker.channel()
    queue = keeper.queue()
    hoarder.call("tx.select")
    burst, control = (
        b"".join(hoarder.frames("", queue, bytes(size))) * (MB // 4 // (size + 200)),
        hoarder.connection.control,
    )
    while not control.pending("connection.blocked"):
        hoarder.connection.write(burst)
        keeper.publish("", queue, "m", wait=False)
        hoarder.send("basic.qos")
        hoarder.wait(lambda: hoarder.pending("basic.qos-ok") or control.pending("connection.blocked"))
        hoarder.inbox.clear()
    reset(hoarder.connection)
    eventually(lambda: broker.get("/api/overview")["alarms"], [])
    eventually(lambda: "no longer blocked" in broker.log())


def test_queues_keep_to_the_budget_and_give_it_back_before_the_alarm(broker):
    ch = publisher(broker)
    for _ in range(10):
        fill(ch, ch.queue(), [bytes(100_000)] * 40)
    # The budget is a quarter of the limit, and the backlog is 40 MB.
    eventually(lambda: memory(broker)["accounts"]["ready"] < 32 * MB)
    assert notices(ch) == []
    hoard_memory(broker)
    eventually(lambda: memory(broker)["accounts"]["ready"] < 5 * MB)


def test_accounts_add_up_when_queues_share_a_body(start_broker):
    broker = start_broker()
    ch = broker.channel(confirm=True)
    exchange = ch.exchange("fanout")
    for _ in range(200):
        ch.bind(ch.queue(), exchange)
    ch.publish(exchange, "", bytes(MB))
    breakdown = memory(broker)
    assert sum(breakdown["accounts"].values()) == breakdown["total"]["rss"] < 200 * MB
    assert breakdown["accounts"]["queues"] > 200 * 100


def test_the_store_has_an_account(broker):
    ch = broker.channel(confirm=True)
    fill(ch, ch.queue(durable=True), numbered(1000, size=100), delivery_mode=2)
    eventually(lambda: memory(broker)["accounts"]["store_tables"] > 0)
    assert memory(broker)["accounts"]["unwritten"] == 0


def test_definitions_have_an_account(start_broker):
    broker = start_broker()
    ch = broker.channel()
    exchange, queue, before = ch.exchange("direct"), ch.queue(), memory(broker)["accounts"]["definitions"]
    for key in numbered(500, size=200):
        ch.bind(queue, exchange, key)
    assert memory(broker)["metadata_store"] > before + 500 * 200
    ch.call("exchange.delete", exchange=exchange)
    eventually(lambda: memory(broker)["accounts"]["definitions"] < before + 10_000)


def test_unfinished_body_has_an_account(broker):
    ch = broker.channel()
    ch.connection.write(b"".join(ch.frames("", "", bytes(4 * MB))[:-1]))
    eventually(lambda: 3 * MB < memory(broker)["accounts"]["unfinished_bodies"] < 4 * MB)
    assert memory(broker)["largest_connections"][0]["memory"] > 3 * MB
    reset(ch.connection)
    eventually(lambda: memory(broker)["accounts"]["unfinished_bodies"], 0)


def alarms(broker):
    [node] = broker.get("/api/nodes")
    return node["mem_alarm"], node["disk_free_alarm"]


def test_only_the_last_alarm_to_end_unblocks(broker, disk):
    ch = publisher(broker)
    hoarder = hoard_memory(broker)
    publish_until_blocked(ch)
    disk.fill()
    # Nothing tells a blocked client of a second alarm.
    eventually(lambda: alarms(broker), (True, True))
    observer = broker.channel()
    queue = observer.queue()
    ch.publish("", queue, "held", wait=False)
    reset(hoarder)
    eventually(lambda: alarms(broker), (False, True))
    time.sleep(0.2)
    assert observer.depth(queue) == 0
    disk.free()
    assert all(ch.all_confirms())
    assert notices(ch).count("connection.unblocked") == 1


def test_client_that_did_not_opt_in_is_held_but_not_told(broker, disk):
    silent, observer = broker.channel(confirm=True), broker.channel()
    queue = silent.queue()
    disk.fill()
    publish_until_blocked(publisher(broker))
    time.sleep(0.2)
    silent.publish("", queue, "m", wait=False)
    time.sleep(0.2)
    assert observer.depth(queue) == 0
    disk.free()
    assert (silent.all_confirms(), notices(silent)) == ([True], [])


@pytest.mark.parametrize("channels", ["same channel", "another channel"])
def test_blocked_connection_can_still_drain_a_queue(broker, disk, channels):
    ch = publisher(broker)
    worker = ch if channels == "same channel" else ch.connection.channel()
    jobs, results, bodies = ch.queue(durable=True), ch.queue(), numbered(50)
    fill(ch, jobs, bodies, delivery_mode=2)
    worker.qos(1)
    worker.consume(jobs)
    disk.fill()
    publish_until_blocked(ch)
    for body in bodies:
        job = worker.delivery()
        assert job.text == body
        ch.publish("", results, body, wait=False)
        worker.ack(job)
    disk.free()
    assert all(ch.all_confirms())
    assert ch.drain(results) == bodies


def test_blocked_publisher_is_buffered_only_so_far(broker, disk):
    ch = publisher(broker)
    data = b"".join(ch.frames("", ch.queue(), bytes(MB)))
    disk.fill()
    publish_until_blocked(ch)
    ch.connection.socket.settimeout(1)
    with pytest.raises(TimeoutError):
        for _ in range(80):
            ch.connection.socket.sendall(data)


@pytest.mark.parametrize("unread", [0, 80], ids=["nothing unread", "behind unread data"])
def test_blocked_client_that_dies_is_cleaned_up(broker, disk, unread):
    ch, observer = publisher(broker, heartbeat=4), broker.channel(confirm=True)
    shared, own = observer.queue(), ch.queue(exclusive=True)
    observer.put(shared, "unacked")
    ch.get(shared)
    disk.fill()
    publish_until_blocked(ch)
    ch.connection.socket.settimeout(1)
    with suppress(TimeoutError):
        ch.connection.socket.sendall(b"".join(ch.frames("", own, bytes(MB))) * unread)
    ch.connection.drop()
    assert observer.take(shared).redelivered
    eventually(lambda: broker.has_queue(own), False)


def test_blocked_client_is_not_timed_out_for_heartbeats_that_nobody_read(broker, disk):
    disk.fill()
    ch = publisher(broker, heartbeat=2)
    publish_until_blocked(ch)
    data, socket = memoryview(b"".join(ch.frames("", "", bytes(MB))) * 80), ch.connection.socket
    ch.published += 80
    socket.settimeout(1)
    with pytest.raises(TimeoutError):
        while data:
            data = data[socket.send(data) :]
    socket.settimeout(30)
    while ch.connection.heartbeats < 7:
        ch.connection.pump()
    disk.free()
    socket.sendall(data)
    assert all(ch.all_confirms())


def test_disk_alarm_leaves_room_to_clean_up(broker, disk):
    ch = broker.channel(confirm=True)
    acked, purged, deleted = (ch.queue(durable=True) for _ in range(3))
    for queue in (acked, purged, deleted):
        ch.put(queue, "m", delivery_mode=2)
    disk.fill()
    publish_until_blocked(publisher(broker))
    ch.ack(ch.get(acked))
    assert ch.call("queue.purge", queue=purged).message_count == 1
    assert ch.call("queue.delete", queue=deleted).message_count == 1
    assert ch.queue(name=acked, durable=True) == acked


def test_ack_that_was_parked_behind_a_publish_gets_through_when_that_is_blocked(broker, disk):
    ch, observer = publisher(broker), broker.channel()
    queue = ch.queue()
    ch.put(queue, "first", "second")
    first, second = ch.get(queue), ch.get(queue)
    disk.fill()
    publish_until_blocked(publisher(broker))
    frames = [method_frame(ch.number, "queue.delete", queue=ch.queue(durable=False), no_wait=True)]
    frames += ch.frames("", queue, "third")
    frames.append(method_frame(ch.number, "basic.reject", delivery_tag=first.delivery_tag, requeue=True))
    ch.connection.write(b"".join(frames))
    eventually(lambda: observer.depth(queue), 1)
    ch.ack(second, multiple=True)
    disk.free()
    eventually(lambda: observer.depth(queue), 2)
    assert observer.drain(queue) == ["first", "third"]
