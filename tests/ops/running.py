"""The `leveret` command, as a broker that one test owns and as a client of it."""

import json
import os
import queue
import re
import signal
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pika

PATIENCE = 60


def until(probe):
    """Calls `probe` until it returns something true, and returns that."""
    end = time.monotonic() + PATIENCE
    while not (found := probe()):
        assert time.monotonic() < end
        time.sleep(0.05)
    return found


@contextmanager
def reserved_port():
    """A socket that is only bound keeps the system from giving its port to anybody else, and lets a broker listen."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        yield reserved.getsockname()[1]


def environment(extra=None):
    """Nothing of the user's own broker, so that no test can reach it."""
    own = {name: value for name, value in os.environ.items() if not name.startswith(("LEVERET_", "RABBITMQ_"))}
    return own | {"LEVERET_PLACEMENT": os.environ.get("LEVERET_PLACEMENT", "")} | (extra or {})


def leveret(*arguments, env=None, stdin=""):
    command = [os.environ["LEVERET_BIN"], *arguments]
    return subprocess.run(
        command, env=environment(env), input=stdin, capture_output=True, text=True, timeout=PATIENCE, check=False
    )


def refusal(result):
    """The one line with which a command failed."""
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1), result
    return result.stderr


def broker_flags(home, config, amqp="127.0.0.1:0"):
    (home / "leveret.toml").write_bytes(config.encode() if isinstance(config, str) else config)
    return ["--config", home / "leveret.toml", "--data-dir", home / "data", *(["--amqp", amqp] if amqp else [])]


def refused_start(home, config, env=None, **options):
    return refusal(leveret(*broker_flags(home, config, **options), env=env))


class Broker:
    def __init__(self, home, config, env=None, flags=(), **options):
        command = [os.environ["LEVERET_BIN"], *broker_flags(home, config, **options), *flags]
        if cores := os.environ.get("LEVERET_CORES"):
            command += ["--cores", cores]
        self.process = subprocess.Popen(command, env=environment(env), stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        self.log, self.expected_status = queue.Queue(), 0
        self.logger = threading.Thread(target=lambda: [self.log.put(line.decode()) for line in self.process.stderr])
        self.logger.start()
        # It announces all its listeners in one write.
        self.announcement = self.process.stdout.read1().decode()
        assert self.announcement, self.log.get(timeout=PATIENCE)
        found = re.findall(r"(\w+)://127\.0\.0\.1:(\d+)(/metrics)?", self.announcement)
        self.ports = {"metrics" if path else scheme: int(port) for scheme, port, path in found}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            self.stop()

    def stop(self):
        try:
            self.process.terminate()
            assert self.process.wait(PATIENCE) == self.expected_status
        finally:
            self.process.kill()
            self.logger.join()

    def kill(self):
        self.expected_status = -signal.SIGKILL
        self.process.kill()
        self.process.wait(PATIENCE)

    def threads(self, prefix):
        """For each thread whose name begins so, by its id: the fields of its `stat` file that follow the name."""
        found = {}
        for folder in Path(f"/proc/{self.process.pid}/task").iterdir():
            # A thread may end meanwhile.
            with suppress(FileNotFoundError, ProcessLookupError):
                name, _, fields = (folder / "stat").read_text().partition(" (")[2].rpartition(") ")
                if name.startswith(prefix):
                    found[int(folder.name)] = fields.split()
        return found

    def logged(self, text):
        """Waits for the next line of the log that has this text."""
        while text not in (line := self.log.get(timeout=PATIENCE)):
            pass
        return line

    def reload(self):
        self.process.send_signal(signal.SIGHUP)
        return self.logged("the certificates were")

    def connect(self, user="guest", password="guest", vhost="/", tls=None, credentials=None):
        return pika.BlockingConnection(
            pika.ConnectionParameters(
                "127.0.0.1",
                self.ports["amqps" if tls else "amqp"],
                vhost,
                credentials or pika.PlainCredentials(user, password),
                ssl_options=tls and pika.SSLOptions(tls, "127.0.0.1"),
                socket_timeout=PATIENCE,
                stack_timeout=PATIENCE,
            )
        )

    def attempt(self, *arguments, env=None, **options):
        url = f"http://127.0.0.1:{self.ports['http']}"
        return leveret(*arguments, env={"LEVERET_URL": url} | (env or {}), **options)

    def admin(self, *arguments, **options):
        result = self.attempt(*arguments, **options)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    def list(self, kind, *arguments, **options):
        return json.loads(self.admin("list", kind, "--json", *arguments, **options))
