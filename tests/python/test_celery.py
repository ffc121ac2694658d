"""A real Celery worker with default settings."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from celery_tasks import add, app, fail, succeed_after
from shortcuts import NEVER_MS
from wire import PATIENCE, eventually

WORKER = "tested@leveret"
PREFETCH = 4  # Celery's default for one process


@pytest.fixture(scope="module", autouse=True)
def worker():
    command = [
        sys.executable,
        "-m",
        "celery",
        "--app=celery_tasks",
        "worker",
        "--concurrency=1",
        f"--hostname={WORKER}",
    ]
    with subprocess.Popen(command, cwd=Path(__file__).parent, start_new_session=True) as process:
        try:
            assert add.delay(0, 0).get(timeout=90) == 0
            yield
            app.control.shutdown(destination=[WORKER])
            assert process.wait(60) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            app.control.purge()
            app.close()


def inspect():
    return app.control.inspect([WORKER], timeout=PATIENCE)


def test_tasks_return_their_results():
    results = [add.delay(n, n) for n in range(30)]
    assert [result.get(timeout=PATIENCE) for result in results] == list(range(0, 60, 2))


def test_failure_reaches_the_caller():
    with pytest.raises(ValueError, match="on purpose"):
        fail.delay("on purpose").get(timeout=PATIENCE)


def test_task_is_retried():
    assert succeed_after.delay(3).get(timeout=PATIENCE) == 3


def test_worker_answers_remote_control(names):
    assert inspect().ping() == {WORKER: {"ok": "pong"}}
    assert add.name in inspect().registered()[WORKER]
    queue = names.queue()
    names.exchanges.append(queue)
    assert app.control.add_consumer(queue, destination=[WORKER], reply=True, timeout=PATIENCE)
    assert add.apply_async((1, 2), queue=queue).get(timeout=PATIENCE) == 3
    assert app.control.cancel_consumer(queue, destination=[WORKER], reply=True, timeout=PATIENCE)


def test_prompt_task_runs_while_countdown_tasks_exceed_the_prefetch():
    for _ in range(3 * PREFETCH):
        add.apply_async((0, 0), countdown=NEVER_MS / 1000)
    # The worker raises its prefetch once per turn of its loop, and a question makes the loop turn.
    eventually(lambda: len(inspect().scheduled()[WORKER]), 3 * PREFETCH)
    assert add.delay(2, 3).get(timeout=PATIENCE) == 5
