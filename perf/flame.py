#!/usr/bin/env python3
"""Draws a flame graph of a broker: of one that is running, or of a new one under a workload.

Needs perf, and inferno from `cargo install inferno`.
"""

import argparse
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import rig
from rig import Failure
from workloads import WARMUP_SECONDS, WORKLOADS

SAMPLES_PER_SECOND = 997
TOOLS = ["perf", "inferno-collapse-perf", "inferno-flamegraph"]
REFUSED = "perf could not record; see `sysctl kernel.perf_event_paranoid`, and run as the broker's user or as root"


def record_command(pid: int, data: Path) -> list[str]:
    # With build ids, perf would keep a copy of each binary in the home directory.
    command = f"perf record --quiet --no-buildid --call-graph dwarf --freq {SAMPLES_PER_SECOND} --pid {pid}"
    return [*command.split(), "--output", str(data)]


@contextmanager
def recording(pid: int, data: Path, delay_seconds: float) -> Iterator[None]:
    with subprocess.Popen([*record_command(pid, data), "--delay", f"{delay_seconds * 1000:.0f}"]) as perf:
        try:
            yield
            if perf.poll():
                raise Failure(REFUSED)
        finally:
            perf.send_signal(signal.SIGINT)


def record_workload(flags: argparse.Namespace, data: Path) -> str:
    """Returns the graph's title, like the next."""
    setup, workload = rig.prepare(flags), WORKLOADS[flags.workload]
    with (
        setup.broker(tls=workload.needs_tls, spare_core=workload.spare_core) as broker,
        workload.neighbour(setup, broker.address),
        recording(broker.process.pid, data, WARMUP_SECONDS),
    ):
        report = workload.load(setup, broker.address, flags.seconds)
    return f"{workload.title}: {report['received_per_second']:,.0f} msg/s"


def record_running(pid: int, seconds: int, data: Path) -> str:
    """It sends the broker no signal and no load."""
    began = time.strftime("%Y-%m-%d %H:%M:%S %Z")
    # perf starts its command once it is recording, so the time that it takes to attach does not count.
    if subprocess.run([*record_command(pid, data), "--", "sleep", str(seconds)], check=False).returncode:
        raise Failure(REFUSED)
    return f"Process {pid}, for {seconds} s from {began}"


def draw(data: Path, title: str) -> Path:
    stacks, folded, svg = (data.with_suffix(suffix) for suffix in (".txt", ".folded", ".svg"))
    stacks.write_text(rig.output(["perf", "script", "--input", data]))
    folded.write_text(rig.output(["inferno-collapse-perf", "--kernel", stacks]))
    stacks.unlink()
    if not folded.stat().st_size:
        raise Failure("there are no samples, since the broker was idle; try more --seconds")
    svg.write_text(rig.output(["inferno-flamegraph", "--title", title, folded]))
    return svg


def main() -> None:
    parser = rig.parser(__doc__)
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("workload", nargs="?", choices=WORKLOADS)
    subject.add_argument("--pid", "--attach", type=rig.positive, help="attach to the running broker with this id")
    parser.add_argument("--seconds", type=rig.positive, default=5, help="default: %(default)s")
    parser.add_argument("--out", type=Path, default=rig.TARGET / "perf", metavar="DIR", help="default: target/perf")
    flags = parser.parse_args()
    if flags.pid and not Path(f"/proc/{flags.pid}").exists():
        raise Failure(f"there is no process {flags.pid}")
    if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
        raise Failure(f"{missing[0]} is not installed; see --help")
    flags.out.mkdir(parents=True, exist_ok=True)
    data = flags.out / f"flame-{flags.pid or flags.workload}.data"
    print(draw(data, record_running(flags.pid, flags.seconds, data) if flags.pid else record_workload(flags, data)))


if __name__ == "__main__":
    rig.run(main)
