"""`leveret backup`, of a broker that goes on working."""

import io
import tarfile
import threading

import requests

from process import TIGHT_LIMIT
from shortcuts import NEVER_MS, fill, numbered, receive
from wire import eventually


def take_all(broker, queue):
    ch = broker.channel()
    count = ch.depth(queue)
    ch.consume(queue, no_ack=True)
    return receive(ch, count)


def download(broker):
    return requests.get(f"{broker.http_url}/api/backup", auth=("guest", "guest"), stream=True, timeout=60)


def test_a_broker_starts_on_a_backup_with_all_that_was_confirmed_before_it(start_broker, tmp_path):
    broker = start_broker(config=TIGHT_LIMIT)
    ch = broker.channel(confirm=True)
    deep, busy, bodies = ch.queue(durable=True), ch.queue(durable=True), numbered(600, 50_000)
    fill(ch, deep, bodies, delivery_mode=2)
    stream = ch.queue({"x-queue-type": "stream"}, durable=True)
    fill(ch, stream, bodies[:400])
    unique = ch.queue({"x-deduplication-window": NEVER_MS}, durable=True)
    ch.put(unique, "first", message_id="42", delivery_mode=2)
    assert ch.drain(unique) == ["first"]
    # The id goes to `ids/` when the log that has it retires.
    broker.stop()
    broker = start_broker(config=TIGHT_LIMIT)
    publisher = broker.channel(confirm=True)
    eventually(lambda: any((broker.data_dir / "ids").glob("*.ids")))
    confirmed, is_over = [], threading.Event()

    def publish():
        while not is_over.is_set():
            assert publisher.put(busy, str(len(confirmed)), delivery_mode=2) == [True]
            confirmed.append(str(len(confirmed)))

    thread = threading.Thread(target=publish)
    thread.start()
    try:
        eventually(lambda: len(confirmed) > 20)
        before = len(confirmed)
        assert "backed up" in broker.admin("backup", tmp_path / "backup")
    finally:
        is_over.set()
        thread.join()
    assert "not empty" in broker.attempt("backup", tmp_path / "backup").stderr
    assert (tmp_path / "backup").stat().st_mode & 0o077 == 0
    # A new kind of file must be added to the backup, or to these.
    names = {path.relative_to(broker.data_dir).parts[0] for path in broker.files()} - {"lock", "reserve", "backup.tmp"}
    assert {path.name for path in (tmp_path / "backup").iterdir()} == names | {"backup.json"}
    broker.stop()

    restored = start_broker(data_dir=tmp_path / "backup")
    assert take_all(restored, deep) == bodies
    assert [it["payload"] for it in restored.admin("find", stream, "--json")] == bodies[:400]
    ch = restored.channel(confirm=True)
    ch.put(unique, "again", message_id="42")
    assert ch.depth(unique) == 0
    kept = take_all(restored, busy)
    assert len(kept) >= before
    assert kept == confirmed[: len(kept)]
    assert "ERROR" not in restored.log()


def test_a_slow_backup_holds_nobody_up_and_keeps_what_is_consumed_meanwhile(start_broker, tmp_path):
    broker = start_broker(config=TIGHT_LIMIT)
    ch = broker.channel(confirm=True)
    queue, bodies = ch.queue(durable=True), numbered(800, 50_000)
    fill(ch, queue, bodies, delivery_mode=2)
    with download(broker) as stalled:
        assert "another backup" in broker.attempt("backup", tmp_path / "second").stderr
        # The segments go, and the log's files are written over.
        assert take_all(broker, queue) == bodies
        later = ch.queue(durable=True)
        fill(ch, later, bodies, delivery_mode=2)
        ch.call("queue.delete", queue=queue)
        with tarfile.open(fileobj=io.BytesIO(stalled.content)) as archive:
            for member in archive:
                (tmp_path / "backup" / member.name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / "backup" / member.name).write_bytes(archive.extractfile(member).read())
    assert not (tmp_path / "second").exists()
    download(broker).close()
    eventually(lambda: (broker.data_dir / "backup.tmp").exists(), False)

    with download(broker):
        broker.kill()
    restarted = start_broker()
    assert not (broker.data_dir / "backup.tmp").exists()
    assert restarted.channel().depth(later) == len(bodies)
    restarted.stop()

    restored = start_broker(data_dir=tmp_path / "backup")
    assert take_all(restored, queue) == bodies
    assert not restored.has_queue(later)
    assert "ERROR" not in restored.log()
