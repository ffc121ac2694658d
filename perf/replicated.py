#!/usr/bin/env python3
"""Measures quorum queues on three nodes that share one core: rates, failover, elections, idle queues and depth."""

import argparse
import json
import shutil
import signal
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import amqp
import rig
from cluster import NAMES, Node, cluster, idle_percent, in_order, wait_until_ready
from compare import BUSY_CORES_MAX, busy_cores, number
from rig import MIB, Broker, Failure, Report, Rig
from workloads import DURABLE, DURABLE_BYTES, LEVERET, OTHER, WARMUP_SECONDS

QUEUE = "bench-replicated"
QUORUM: amqp.Arguments = {"x-queue-type": "quorum"}
PERSISTENT = f"--flag persistent --size {DURABLE_BYTES}"
RATES = {
    "rate": ("Confirmed 1 KiB, 1,000 in flight", "--confirm 1000"),
    "one": ("One in flight", "--confirm 1"),
    "spread": ("1,000 in flight over 100 queues", "--confirm 1000 --queues 100"),
}
TIMES_THE_OTHER = {"rate": 20, "one": 6}
SPREAD_SHARE = 0.6
FAILOVERS = {"kill": (signal.SIGKILL, "killed", 0.1), "pause": (signal.SIGSTOP, "paused", 2.0)}
IDLE_KB_MAX, IDLE_PERCENT_MAX, LED_AGAIN_SECONDS_MAX = 16, 2, 3
DEPTH_MIB_MAX = 400
BYSTANDER_SECONDS = 5
WAIT_SECONDS = 600

Nodes = dict[str, Node]
Row = list[str]


def judged(what: str, figure: str, target: str, is_met: bool) -> Row:
    return [what, figure, target, "met" if is_met else "MISSED"]


def under(what: str, value: float, unit: str, bound: float) -> Row:
    return judged(what, f"{number(value)} {unit}", f"< {bound:g} {unit}", value < bound)


def wait_until(condition: Callable[[], bool], what: str, every: float = 0.1) -> None:
    deadline = time.monotonic() + WAIT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise Failure(f"waited {WAIT_SECONDS} s until {what}")
        time.sleep(every)


def describe(node: Broker, queue: str) -> Any:
    return json.loads(node.request(f"/api/queues/%2F/{queue}"))


def wait_for_members(node: Broker, queue: str) -> Any:
    """Returns the queue's description, once it has a voter online on each node."""
    wait_until(lambda: len(describe(node, queue).get("online", [])) == len(NAMES), f"{queue} has all its members")
    return describe(node, queue)


def declare(nodes: Nodes, queue: str) -> list[Node]:
    """Returns its leader's node, and then the others."""
    with amqp.Connection(nodes["a"].uri) as connection:
        connection.call(amqp.declare_queue(queue, QUORUM, durable=True))
    wait_until(lambda: bool(describe(nodes["a"], queue).get("leader")), f"{queue} has a leader")
    leader = nodes[wait_for_members(nodes["a"], queue)["leader"].removeprefix("leveret@")]
    return [leader, *(node for node in nodes.values() if node is not leader)]


def led_queues(nodes: Iterable[Node]) -> int:
    lines = (line for node in nodes for line in node.request("/metrics").decode().splitlines())
    return sum(int(line.split()[-1]) for line in lines if line.startswith("leveret_replicated_queues_led"))


def rates(setup: Rig, nodes: Nodes, flags: argparse.Namespace) -> Iterator[Row]:
    """The clients are on the first node, which declares the queues and so leads them."""
    chosen = [name for name in RATES if name in flags.rows or (name == "rate" and "spread" in flags.rows)]
    uris = {LEVERET: nodes["a"].uri} | ({OTHER: flags.other.split(",")[0]} if flags.other else {})
    # Nodes that are still joining would leave a queue with fewer members, and its rate too high.
    declare(nodes, QUEUE)
    runs = [(name, subject) for name in chosen for subject in uris if subject == LEVERET or name in TIMES_THE_OTHER]
    best: dict[tuple[str, str], float] = defaultdict(float)
    for round_ in range(flags.rounds):
        for name, subject in in_order(runs, round_):
            more = ["--time", flags.seconds, "--warmup", WARMUP_SECONDS]
            rate = setup.load(uris[subject], f"{DURABLE} {RATES[name][1]}", *more)["confirmed_per_second"]
            print(f"{name:<10}{subject:<10}{number(rate):>12} msg/s", file=sys.stderr)
            best[name, subject] = max(best[name, subject], rate)
    for name in chosen:
        ours = best[name, LEVERET]
        what, figure = RATES[name][0], f"{number(ours)} msg/s"
        against, bound = ("one queue", SPREAD_SHARE) if name == "spread" else ("the other", TIMES_THE_OTHER[name])
        target = f"≥ {bound:g} × {against}"
        if theirs := best.get(("rate", LEVERET) if name == "spread" else (name, OTHER)):
            yield judged(what, f"{figure}, {number(ours / theirs)} × {number(theirs)}", target, ours >= bound * theirs)
        else:
            yield [what, figure, target, ""]


def next_confirm(leader: Node, follower: Node, queue: str, how: signal.Signals) -> float:
    """Seconds from the signal to the end of the longest wait for a confirm, for a client with one message in flight.

    The first confirm after the signal would not do, since the old leader may still have committed that message.
    """
    with amqp.Connection(follower.uri) as connection:
        connection.call(amqp.select_confirms())

        def confirm() -> tuple[float, float]:
            began = time.monotonic()
            if connection.call(amqp.publish("", queue, bytes(DURABLE_BYTES), persistent=True)).id != amqp.ACK:
                raise Failure("a publish was nacked")
            return time.monotonic() - began, time.monotonic()

        for _ in range(200):
            confirm()
        struck = time.monotonic()
        leader.process.send_signal(how)
        return max(confirm() for _ in range(200))[1] - struck


def failovers(_setup: Rig, nodes: Nodes, flags: argparse.Namespace) -> Iterator[Row]:
    times = defaultdict(list)
    for round_ in range(flags.rounds):
        for name in in_order([name for name in FAILOVERS if name in flags.rows], round_):
            queue, how = f"{QUEUE}-{name}-{round_}", FAILOVERS[name][0]
            leader, *followers = declare(nodes, queue)
            try:
                times[name].append(next_confirm(leader, followers[round_ % 2], queue, how))
            finally:
                leader.process.send_signal(signal.SIGCONT)
            print(f"{name:<10}{times[name][-1]:.3f} s", file=sys.stderr)
            if how == signal.SIGKILL:
                leader.process.wait()
                leader.start()
                wait_until_ready([leader])
            wait_for_members(followers[0], queue)
            # Until then the others may not count it as ready, and would give a new queue to somebody else.
            time.sleep(1)
    for name, values in times.items():
        _, word, bound = FAILOVERS[name]
        figure = f"{statistics.median(values):.3f} s, at worst {max(values):.3f} s"
        yield judged(f"Next confirm after the leader is {word}", figure, f"< {bound:g} s", max(values) < bound)


def elections(setup: Rig, nodes: Nodes, flags: argparse.Namespace) -> Iterator[Row]:
    leader, *_ = declare(nodes, QUEUE)
    before = describe(leader, QUEUE)["replication"]["term"]
    report = setup.load(leader.uri, f"{PERSISTENT} --confirm 1000 --queue {QUEUE}", "--time", flags.load_seconds)
    count = describe(leader, QUEUE)["replication"]["term"] - before
    what = f"Elections in {flags.load_seconds} s at {number(report['confirmed_per_second'])} msg/s"
    yield judged(what, str(count), "0", count == 0)


def idle(_setup: Rig, nodes: Nodes, flags: argparse.Namespace) -> Iterator[Row]:
    """One node leads them all, which is the worst case for its memory and for the kill."""
    leader, *followers = everyone = list(nodes.values())
    before = [node.memory() for node in everyone]
    with amqp.Connection(leader.uri) as connection:
        names = (f"{QUEUE}-{index}" for index in range(flags.queues))
        connection.call_all(amqp.declare_queue(name, QUORUM, durable=True) for name in names)
    wait_until(lambda: led_queues(everyone) == flags.queues, "all queues have leaders", every=1)
    time.sleep(5)
    what = f"{flags.queues:,} idle queues"
    percent = idle_percent(everyone)
    grown = max(node.memory() - bytes_ for node, bytes_ in zip(everyone, before, strict=True))
    yield under(f"{what}: each, on the node that grew most", grown / flags.queues / 1000, "KB", IDLE_KB_MAX)
    yield under(f"{what}: of a core, for all three nodes", percent, "%", IDLE_PERCENT_MAX)
    struck = time.monotonic()
    leader.stop(signal.SIGKILL)
    # Each look takes time from the core that is being measured.
    wait_until(lambda: led_queues(followers) >= flags.queues, "all queues are led again", every=0.25)
    yield under(f"{what}: all led again after a kill", time.monotonic() - struck, "s", LED_AGAIN_SECONDS_MAX)


def bystander_p99(setup: Rig, node: Node, queue: str, meanwhile: Callable[[], None]) -> float:
    """In milliseconds, of the confirms of 500 messages a second, for as long as `meanwhile` takes."""
    flags = f"{PERSISTENT} --confirm 1000 --rate 500 --warmup 0 --time {2 * WAIT_SECONDS} --queue {queue} --json"
    command = [str(setup.bench), "--uri", node.uri, "--cores", str(setup.load_core), *flags.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as bench:
        try:
            time.sleep(0.2)
            meanwhile()
        finally:
            bench.terminate()
        report: Report = json.loads(bench.communicate()[0] or "{}")
    if not report.get("confirm_latency_us") or report["error"] or any(report["faults"].values()):
        raise Failure(f"the bystander has failed: {report}")
    return float(report["confirm_latency_us"]["p99"]) / 1000


def depth(setup: Rig, nodes: Nodes, flags: argparse.Namespace) -> Iterator[Row]:
    bystander = f"{QUEUE}-bystander"
    leader, follower, newcomer = declare(nodes, QUEUE)
    declare(nodes, bystander)
    fill = f"--flag persistent --size 200 --confirm 10000 --consumers 0 --queue {QUEUE}"
    setup.load(leader.uri, fill, "--pmessages", flags.messages)
    what = f"{flags.messages:,} messages"
    peak = max(node.memory("VmHWM") for node in (follower, newcomer))
    yield under(f"{what}: a follower's peak memory", peak / MIB, "MiB", DEPTH_MIB_MAX)
    calm = bystander_p99(setup, leader, bystander, lambda: time.sleep(BYSTANDER_SECONDS))

    newcomer.stop(signal.SIGKILL)
    shutil.rmtree(newcomer.data)
    wait_until(lambda: len(describe(leader, QUEUE)["online"]) < len(NAMES), "the member is missed")
    moments = []

    def catch_up() -> None:
        newcomer.start()
        wait_until_ready([newcomer])
        moments.append(time.monotonic())
        wait_for_members(leader, QUEUE)
        moments.append(time.monotonic())

    disturbed = bystander_p99(setup, leader, bystander, catch_up)
    yield [f"{what}: a new member catches up", f"{number(moments[1] - moments[0])} s", "", ""]
    yield under(f"{what}: its peak memory", newcomer.memory("VmHWM") / MIB, "MiB", DEPTH_MIB_MAX)
    yield [f"{what}: a bystander's p99 meanwhile", f"{number(disturbed)} ms, and {number(calm)} ms before", "", ""]
    with amqp.Connection(newcomer.uri) as connection:
        if (count := connection.depth(QUEUE)) != flags.messages:
            raise Failure(f"the queue has {count:,} messages")


MEASUREMENTS: list[tuple[list[str], Callable[[Rig, Nodes, argparse.Namespace], Iterator[Row]]]] = [
    (list(RATES), rates),
    (list(FAILOVERS), failovers),
    (["elections"], elections),
    (["idle"], idle),
    (["depth"], depth),
]


def main() -> None:
    known = [name for names, _ in MEASUREMENTS for name in names]
    parser = rig.parser(__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"only these, of: {', '.join(known)}")
    parser.add_argument("--other", metavar="URIS", help="another cluster, for the rates; the first node gets the load")
    for flag, default, meaning in (
        ("--rounds", 5, "of the rates and the failovers"),
        ("--seconds", 2, "of each run for a rate"),
        ("--load-seconds", 30, "of full load, in which elections are counted"),
        ("--queues", 10_000, "that are idle"),
        ("--messages", 10_000_000, "in the deep queue"),
    ):
        parser.add_argument(flag, type=rig.positive, default=default, help=f"{meaning} (default: %(default)s)")
    flags = parser.parse_args()
    if unknown := set(flags.rows) - set(known):
        parser.error(f"there is no row {min(unknown)}")
    flags.rows = flags.rows or known
    setup = rig.prepare(flags)
    rows, disturbed = [["What", "Figure", "Target", "Result"]], []
    try:
        for names, measure in MEASUREMENTS:
            if chosen := [name for name in names if name in flags.rows]:
                print(f"Measuring {', '.join(chosen)}", file=sys.stderr)
                disturbed += chosen if busy_cores() > BUSY_CORES_MAX else []
                with cluster(setup) as nodes:
                    rows.extend(measure(setup, nodes, flags))
    finally:
        print(rig.markdown(rows))
    if disturbed:
        print(f"\nThe host was busy with other work at the start of: {', '.join(disturbed)}.")


if __name__ == "__main__":
    rig.run(main)
