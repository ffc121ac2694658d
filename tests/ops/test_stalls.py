"""Each test causes a stall, and finds it as an operator would. A busy machine adds stalls of its own."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from datetime import datetime
from itertools import pairwise
from pathlib import Path

import pika
import pytest
import requests

from delays import Delays
from running import PATIENCE, refusal, until

PAUSE = 0.3
REACTOR_TIMEOUT_MAX = 0.1
PERF = Path(__file__).parents[2] / "perf"


@pytest.fixture
def delays(tmp_path):
    return Delays(tmp_path)


def get(broker, path):
    with requests.Session() as http:
        http.trust_env = False
        return http.get(f"http://127.0.0.1:{broker.ports['http']}/{path}", auth=("guest", "guest"), timeout=PATIENCE)


def stalls(broker, cause, seconds=0):
    return [it for it in broker.list("stalls") if it["cause"] == cause and it["length"] >= seconds * 1e6]


def counted(broker, name, cause):
    return float(
        re.search(rf'^leveret_{name}_total{{cause="{cause}"}} (.+)$', get(broker, "metrics").text, re.MULTILINE)[1]
    )


def worst_socket_seconds(broker):
    return max((it["socket_to_socket"] or {"max": 0})["max"] for it in broker.list("reactors")) / 1e6


@contextmanager
def load(broker):
    """A publisher that does not wait for the broker, so that its messages pile up in the socket. Gives their times."""
    done, sent = threading.Event(), []

    def publish():
        with broker.connect() as connection:
            channel = connection.channel()
            while not done.wait(0.001):
                channel.basic_publish("", "nowhere", b"")
                sent.append(time.time())

    thread = threading.Thread(target=publish)
    thread.start()
    try:
        until(lambda: sent)
        yield sent
    finally:
        done.set()
        thread.join()


def hold_stopped_under_load(broker, sent):
    """Waits until it has stopped, and lets it go on once it has missed PAUSE of the load. Returns when that began."""
    os.waitpid(broker.process.pid, os.WUNTRACED)
    times = [*sent, time.time()]
    # A reactor sees a pause from the end of its timeout. That grows if a busy machine has left a gap in the load.
    longest_gap = max(later - earlier for earlier, later in pairwise(times))
    began = times[-1] + min(longest_gap, REACTOR_TIMEOUT_MAX)
    until(lambda: sent[-1] > began + PAUSE)
    broker.process.send_signal(signal.SIGCONT)
    return began


def publish_with_a_slow_sync(channel, delays):
    delays.slow_disk.touch()
    channel.basic_publish("", "orders", b"", pika.BasicProperties(delivery_mode=2))
    delays.slow_disk.unlink()


@pytest.mark.parametrize("place", ["sleep", "turn", "busy poll"])
def test_a_pause_under_load_is_the_worst_figure_wherever_it_lands(start, delays, place):
    broker = start("busy_poll = 10000" if place == "busy poll" else "", env=delays.env)
    began = time.time()
    with load(broker) as sent, broker.connect() as connection:
        channel = connection.channel()
        if place == "turn":
            channel.basic_publish("", "nowhere", b"<stop>")
        else:
            broker.process.send_signal(signal.SIGSTOP)
        midway = hold_stopped_under_load(broker, sent) + PAUSE / 2
        until(lambda: worst_socket_seconds(broker) > PAUSE - 0.05)

    def covers_the_pause(stall):
        return stall["timestamp"] / 1e3 < midway < stall["timestamp"] / 1e3 + stall["length"] / 1e6

    stall = until(lambda: list(filter(covers_the_pause, stalls(broker, "descheduled", PAUSE - 0.05))))[0]
    assert stall["length"] / 1e6 < time.time() - began + 0.1
    assert datetime.fromisoformat(stall["time"]).timestamp() == pytest.approx(stall["timestamp"] / 1e3, abs=0.001)
    assert "a long stall" in broker.logged('cause="descheduled"')
    assert json.loads(broker.admin("top", "--json"))["stalls"][0]["length"] >= stall["length"]
    until(lambda: counted(broker, "stall_seconds", "descheduled") > PAUSE - 0.05)


def test_sleep_is_no_stall_but_a_pause_of_an_idle_broker_is(broker):
    with broker.connect() as connection:
        channel = connection.channel()
        time.sleep(1.5)
        channel.queue_declare("")
    assert worst_socket_seconds(broker) < 1
    assert stalls(broker, "descheduled", 1) == []
    time.sleep(0.3)
    broker.process.send_signal(signal.SIGSTOP)
    os.waitpid(broker.process.pid, os.WUNTRACED)
    time.sleep(1.2)
    broker.process.send_signal(signal.SIGCONT)
    until(lambda: stalls(broker, "descheduled", 1))


def test_computing_says_on_what(start, delays):
    broker = start(env=delays.env)
    with broker.connect() as connection:
        channel = connection.channel()

        # A turn that also does background work is named after that.
        def compute():
            channel.basic_publish("", "nowhere", b"<compute>")
            return [it for it in stalls(broker, "computing", 0.006) if it["detail"] == "reading and writing sockets"]

        assert until(compute)[0]["reactor"] is not None


@pytest.mark.parametrize(("kind", "store"), [("classic", "classic queues"), ("stream", "streams")])
def test_a_slow_sync_names_its_store(start, delays, kind, store):
    broker = start(env=delays.env)
    with broker.connect() as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        channel.queue_declare("orders", durable=True, arguments={"x-queue-type": kind})

        # A sync that falls within a pause of a busy machine is rightly left out.
        def sync_slowly():
            publish_with_a_slow_sync(channel, delays)
            return any(store in it["detail"] for it in stalls(broker, "slow_sync", 0.2))

        until(sync_slowly)
    assert max(it["sync"]["max"] for it in broker.list("reactors") if it["sync"]) >= 0.2e6
    assert "a long stall" in broker.logged('cause="slow_sync"')
    assert counted(broker, "stalls", "slow_sync") >= 1
    heading, *rows = broker.admin("list", "stalls", "--name", "slow_sync").splitlines()
    assert heading.split() == ["time", "length", "cause", "reactor", "queue", "detail"]
    assert rows and all("slow_sync" in row for row in rows)


def test_an_alarm_is_listed_while_it_lasts(start):
    broker = start("disk_free_limit = '1000 TB'")
    [first], [later] = stalls(broker, "alarm"), stalls(broker, "alarm")
    assert first["ongoing"] and "disk" in first["detail"]
    assert later["timestamp"] == first["timestamp"] and later["length"] > first["length"]

    def found(query):
        return [it["cause"] for it in get(broker, f"api/stalls?name=alarm&{query}").json()]

    assert found(f"since={first['timestamp'] + 1}&until={first['timestamp'] + 2}") == ["alarm"]
    assert found(f"until={first['timestamp'] - 1}") == found(f"since={first['timestamp'] + 3_600_000}") == []
    assert broker.list("stalls", "--name", "alarm", "--since", "1s") != broker.list("stalls", "--until", "1h") == []
    assert get(broker, "api/stalls?since=noon").status_code == 400
    assert "no vhost" in refusal(broker.attempt("list", "stalls", "--vhost", "/"))


def test_the_historys_table_shows_a_slow_disk_and_a_pause(start, delays):
    broker = start(env=delays.env)

    def worst_seconds(column):
        heading, *rows = (line.split() for line in broker.admin("list", "history", "--since", "10m").splitlines())
        cells = [row[heading.index(column)] for row in rows]
        return max((float(cell) / 1e6 for cell in cells if cell != "-"), default=0)

    until(lambda: broker.list("history"))
    with broker.connect() as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        channel.queue_declare("orders", durable=True, arguments={"x-queue-type": "stream"})
        publish_with_a_slow_sync(channel, delays)
        until(lambda: min(worst_seconds("confirm.p99"), worst_seconds("sync.max")) >= 0.2)
    with load(broker) as sent:
        broker.process.send_signal(signal.SIGSTOP)
        hold_stopped_under_load(broker, sent)
        until(lambda: worst_seconds("socket_to_socket.max") > PAUSE - 0.05)


def test_the_profiler_attaches_to_a_running_broker(broker, tmp_path):
    probe = ["perf", "record", "--output", tmp_path / "probe.data", "true"]
    if not shutil.which("perf") or subprocess.run(probe, capture_output=True, check=False).returncode:
        pytest.skip("perf cannot record here")
    # Drawing is left out, since perf takes minutes to name the inlined functions of a debug build.
    data = tmp_path / "broker.data"
    record = f"import flame; flame.record_running({broker.process.pid}, 2, flame.Path({str(data)!r}))"
    with load(broker):
        subprocess.run([sys.executable, "-c", record], cwd=PERF, check=True, timeout=PATIENCE)
    threads = ["perf", "script", "--hide-call-graph", "--fields", "comm", "--input", data]
    assert "reactor" in subprocess.check_output(threads, text=True, timeout=PATIENCE)
