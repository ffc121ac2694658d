"""Starts a Leveret for each end, unless the environment names the brokers."""

import atexit
import os
import re
import subprocess
import tempfile
from contextlib import ExitStack

started = ExitStack()
atexit.register(started.close)


def start(prefix):
    data = started.enter_context(tempfile.TemporaryDirectory())
    command = [os.environ["LEVERET_BIN"], "--amqp", "127.0.0.1:0", "--data-dir", data]
    if cores := os.environ.get("LEVERET_CORES"):
        command += ["--cores", cores]
    env = os.environ | {"LEVERET_EVENT_EXCHANGE": "true"}
    process = started.enter_context(subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True))
    started.callback(process.terminate)
    amqp, http = (re.search(r"://(127\.0\.0\.1:\d+)", process.stdout.readline())[1] for _ in range(2))
    os.environ[prefix + "AMQP_URL"] = f"amqp://guest:guest@{amqp}/%2F"
    os.environ[prefix + "MANAGEMENT_URL"] = f"http://guest:guest@{http}"


if "LEVERET_BIN" in os.environ:
    start("")
    if "OTHER_AMQP_URL" not in os.environ:
        start("OTHER_")
