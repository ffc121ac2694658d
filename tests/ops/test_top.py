import json
import os
import pty
import select
import signal
import subprocess
import termios

import pytest

from running import PATIENCE, environment, refusal

NAME = "slow\x1b[31m\tqueue"
TITLES = [
    "Reactors, since the last view",
    "Slowest queues",
    "Slowest consumers",
    "Recent stalls, the longest of five minutes",
]


@pytest.fixture
def behind(broker):
    """The broker, with a consumer that is stuck between two that have nothing to do."""
    with broker.connect() as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        for name, tag in [("a", "idle-a"), (NAME, "stuck\x1b]0;title\x07"), ("z", "idle-z")]:
            channel.queue_declare(name, durable=True)
            channel.basic_consume(name, lambda *_: None, consumer_tag=tag)
        channel.basic_publish("", NAME, b"", mandatory=True)
        yield broker


def test_without_a_terminal_it_prints_one_view_in_which_names_are_text(behind):
    text = behind.admin("top")
    lines = text.splitlines()
    assert [line for line in lines if line in TITLES] == TITLES
    assert all(line.isprintable() for line in lines)
    assert "slow\\u001b[31m" in lines[lines.index("Slowest queues") + 2]
    assert "stuck\\u001b]0;title\\u0007" in lines[lines.index("Slowest consumers") + 2]


def test_json_is_a_line_for_each_view(behind):
    first, second = map(json.loads, behind.admin("top", "--json", "--count", "2", "--interval", "0.1").splitlines())
    assert set(first) == {"timestamp", "reactors", "queues", "consumers", "stalls"}
    assert first["reactors"][0]["reactor"] == 0 and isinstance(first["stalls"], list)
    assert first["consumers"][0]["consumer_tag"].startswith("stuck\x1b")
    assert 0 < first["queues"][0]["latency"]["behind"] < second["queues"][0]["latency"]["behind"]

    behind.admin("add", "vhost", "other")
    assert json.loads(behind.admin("top", "--json", "--vhost", "other"))["queues"] == []


def test_mistakes_are_refused(broker):
    assert "--interval" in refusal(broker.attempt("top", "--interval", "0"))
    assert "--interval" in refusal(broker.attempt("top", "--interval", "nan"))
    assert "missing" in refusal(broker.attempt("top", "--vhost", "missing"))


@pytest.mark.parametrize("end", ["q", "interrupt"])
def test_a_terminal_is_redrawn_also_while_the_broker_is_paused_and_is_left_as_it_was(behind, end):
    master, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (20, 80))
    settings, shown = termios.tcgetattr(terminal), bytearray()

    def read_until(text, times=1):
        while shown.count(text) < times:
            assert select.select([master], [], [], PATIENCE)[0], shown
            shown.extend(os.read(master, 1 << 16))

    command = [os.environ["LEVERET_BIN"], "top", "--interval", "0.1", "--url", f"127.0.0.1:{behind.ports['http']}"]
    top = subprocess.Popen(command, env=environment(), stdin=terminal, stdout=terminal)
    try:
        read_until(b"Recent stalls", 3)
        assert all(frame.count(b"\n") < 20 for frame in shown.split(b"\x1b[H"))
        assert b"\\u001b[31m" in shown and b"\x1b[31m" not in shown and b"\x07" not in shown
        if end == "q":
            behind.process.send_signal(signal.SIGSTOP)
            read_until(b"no answer for")
            os.write(master, b"q")
        else:
            top.send_signal(signal.SIGINT)
        read_until(b"\x1b[?1049l")
        assert top.wait(PATIENCE) == 0
        assert termios.tcgetattr(terminal) == settings
    finally:
        behind.process.send_signal(signal.SIGCONT)
        top.kill()
        top.wait()
        os.close(master)
        os.close(terminal)
