"""A broker process that one test owns, laid out like the shared one by the variables of run-clients.sh."""

import json
import os
import re
import subprocess
from pathlib import Path

import requests

from harness import Broker

MB = 1 << 20
# The limit counts the broker's code, which is about 48 MB in a debug build. So a backlog of 100 MB is far more than fits.
TIGHT_LIMIT = "memory_limit = '120MB'"


class BrokerProcess(Broker):
    def __init__(self, home, config="", data_dir=None, address="127.0.0.1:0"):
        self.data_dir, self.log_path = data_dir or home / "data", home / "stderr"
        self.has_ended = False
        (home / "leveret.toml").write_text(config)
        command = [os.environ["LEVERET_BIN"], "--amqp", address]
        command += ["--data-dir", self.data_dir, "--config", home / "leveret.toml"]
        if cores := os.environ.get("LEVERET_CORES"):
            command += ["--cores", cores]
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        announced = re.search(r"amqp://(127\.0\.0\.1:\d+)", self.process.stdout.readline())
        assert announced, f"the broker did not start: {self.log()}"
        self.address, self.is_ended = announced[1], False
        self.http_url = self.process.stdout.readline().split()[-1]
        super().__init__(f"amqp://guest:guest@{self.address}/%2F")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if not self.is_ended:
            self.stop()

    def kill(self):
        with self.process:
            self.process.kill()
        self.is_ended = True

    def stop(self):
        self.is_ended = True
        for connection in self.connections:
            connection.drop()
        with self.process:
            try:
                if not self.has_ended:
                    self.end("terminate")
            finally:
                self.process.kill()

    def end(self, how):
        """Ends the process by `terminate`, which must be clean, or by `kill`."""
        self.has_ended = True
        getattr(self.process, how)()
        assert self.process.wait(60) == 0 or how == "kill", self.log()

    def put(self, path, body):
        requests.put(self.http_url + path, json=body, auth=("guest", "guest"), timeout=60).raise_for_status()

    def post(self, path, body):
        return requests.post(self.http_url + path, json=body, auth=("guest", "guest"), timeout=60).json()

    def get(self, path):
        return requests.get(self.http_url + path, auth=("guest", "guest"), timeout=60).json()

    def begin(self, *arguments):
        """Starts an admin command against this broker."""
        command = [os.environ["LEVERET_BIN"], *arguments, "--url", self.http_url]
        return subprocess.Popen(command, env={}, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def attempt(self, *arguments):
        with self.begin(*arguments) as command:
            output = command.communicate(timeout=120)
        return subprocess.CompletedProcess(arguments, command.returncode, *output)

    def admin(self, *arguments):
        """Like `attempt`, but it must succeed. Returns what it prints, parsed if that is JSON."""
        result = self.attempt(*arguments)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    def log(self):
        return self.log_path.read_text()

    def resident_bytes(self, field="RssAnon"):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(rf"{field}:\s*(\d+) kB", status)[1]) * 1024

    def descriptors(self):
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))

    def files(self):
        return [Path(folder, name) for folder, _, names in os.walk(self.data_dir) for name in names]
