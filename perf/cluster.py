#!/usr/bin/env python3
"""Measures three nodes on one core beside a single broker: latency, peak rate, declares and idle processor time."""

import json
import random
import secrets
import select
import socket
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import amqp
import rig
from compare import BUSY_CORES_MAX, busy_cores, falls_behind, figure, number, show
from rig import Broker, Failure, Report, Rig
from workloads import P50, P99, RATE, WARMUP_SECONDS, WORKLOADS

NAMES = "abc"
START_SECONDS = 60
QUEUE = "bench-cluster"
SINGLE, OWN, ACROSS, BACK = "single broker", "own node", "across", "there and back"
LATENCY, PEAK = WORKLOADS["10k"], WORKLOADS["peak"]
# The bounds on a path's figure, as a multiple of another path's: an upper one for latency, a lower one for the rate.
AGAINST = {OWN: SINGLE, ACROSS: OWN, BACK: OWN}
TARGETS = {(OWN, P50): 1.1, (OWN, RATE): 0.9, (ACROSS, P50): 2.0, (ACROSS, RATE): 0.35}
IDLE_SECONDS = 10
IDLE_PERCENT_MAX = 1

T = TypeVar("T")


class Node(Broker):
    def start(self) -> None:
        """It cannot become ready before its peers run, so `read_addresses` comes later."""
        self.spawn()


@dataclass(frozen=True)
class Route:
    """The nodes that a message passes."""

    producer: Broker
    home: Broker
    consumer: Broker


def free_ports(count: int) -> list[int]:
    """They are below the range that the system hands out by itself, so that no node's other sockets take them first."""
    ports = []
    for port in random.sample(range(20000, 32000), 100):
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            ports.append(port)
        if len(ports) == count:
            return ports
    raise Failure("found no free ports")


def wait_until_ready(nodes: Iterable[Broker]) -> None:
    starting = {node.process.stdout: node for node in nodes if node.process.stdout}
    while starting:
        if not (announced := select.select(list(starting), [], [], START_SECONDS)[0]):
            raise Failure(f"a node did not become ready in {START_SECONDS} s")
        starting.pop(announced[0]).read_addresses()


@contextmanager
def cluster(setup: Rig) -> Iterator[dict[str, Node]]:
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="leveret-", dir=setup.scratch)))
        config = home / "leveret.toml"
        config.write_text(f"cluster_secret = '{secrets.token_hex(32)}'\n")
        peers = ",".join(f"{name}=127.0.0.1:{port}" for name, port in zip(NAMES, free_ports(len(NAMES)), strict=True))
        nodes = {}
        for name in NAMES:
            flags = ["--config", config, "--node", name, "--peers", peers]
            nodes[name] = Node(setup.leveret, setup.broker_cores, home / name, flags=flags)
            stack.callback(nodes[name].stop)
        wait_until_ready(nodes.values())
        yield nodes


def in_order(items: Sequence[T], round_: int) -> Sequence[T]:
    """The order turns about, so that none always runs in another's wake."""
    return items[::-1] if round_ % 2 else items


def load(setup: Rig, route: Route, flags: str, seconds: int) -> Report:
    """A queue lives on the node through which it was declared."""
    with amqp.Connection(route.home.uri) as connection:
        connection.call(amqp.declare_queue(QUEUE, durable=True))
        more = ["--consumer-uris", route.consumer.uri, "--queue", QUEUE, "--time", seconds, "--warmup", WARMUP_SECONDS]
        report = setup.load(route.producer.uri, flags, *more)
        connection.call(amqp.delete_queue(QUEUE))
        return report


def declare_rate(broker: Broker, seconds: int, *, durable: bool) -> float:
    """Queues a second, from one client that waits for each answer. Those that are not durable are exclusive."""
    with amqp.Connection(broker.uri) as connection:
        count, began = 0, time.monotonic()
        while (elapsed := time.monotonic() - began) < seconds:
            connection.call(amqp.declare_queue(f"{QUEUE}-{count}", durable=durable, exclusive=not durable))
            count += 1
        connection.call_all(amqp.delete_queue(f"{QUEUE}-{index}") for index in range(count))
        return count / elapsed


def declarers(single: Broker, nodes: dict[str, Node]) -> dict[str, Broker]:
    leader = json.loads(nodes[NAMES[0]].request("/api/cluster"))["leader"]
    if leader is None:
        raise Failure("the cluster has no leader")
    leader = leader.removeprefix("leveret@")
    return {SINGLE: single, "leader": nodes[leader], "follower": nodes[next(it for it in NAMES if it != leader)]}


def idle_percent(brokers: Sequence[Broker]) -> float:
    """Of one core, for all of them together."""
    before, began = sum(broker.cpu_seconds() for broker in brokers), time.monotonic()
    time.sleep(IDLE_SECONDS)
    return 100 * (sum(broker.cpu_seconds() for broker in brokers) - before) / (time.monotonic() - began)


def best(reports: dict[tuple[str, str], list[Report]], path: str, metric: str) -> float | None:
    """There is no latency if no run kept up with the rate."""
    if metric == RATE:
        return max(figure(report, RATE) for report in reports[PEAK.name, path])
    return min((figure(it, metric) for it in reports[LATENCY.name, path] if not falls_behind(it)), default=None)


def message_row(reports: dict[tuple[str, str], list[Report]], path: str, metric: str) -> list[str]:
    ours = best(reports, path, metric)
    cells = [path, metric, "falls behind" if ours is None else number(ours)]
    theirs = best(reports, AGAINST[path], metric) if path in AGAINST else None
    if not ours or not theirs:
        return [*cells, "", "", ""]
    cells.append(f"{number(ours / theirs)} × {AGAINST[path]}")
    if (bound := TARGETS.get((path, metric))) is None:
        return [*cells, "", ""]
    is_met = ours / theirs >= bound if metric == RATE else ours / theirs <= bound
    return [*cells, f"{'≥' if metric == RATE else '≤'} {bound:g}", "met" if is_met else "MISSED"]


def main() -> None:
    parser = rig.parser(__doc__)
    parser.add_argument("--rounds", type=rig.positive, default=5, help="the best counts (default: %(default)s)")
    parser.add_argument("--seconds", type=rig.positive, default=2, help="of each run (default: %(default)s)")
    flags = parser.parse_args()
    setup = rig.prepare(flags)
    reports: dict[tuple[str, str], list[Report]] = defaultdict(list)
    declares: dict[tuple[str, str], float] = defaultdict(float)
    disturbed = 0
    with setup.broker() as single, cluster(setup) as nodes:
        a, b = nodes["a"], nodes["b"]
        routes = {
            SINGLE: Route(single, single, single),
            OWN: Route(a, a, a),
            ACROSS: Route(a, b, b),
            BACK: Route(a, b, a),
        }
        for round_ in range(flags.rounds):
            print(f"Round {round_ + 1} of {flags.rounds}", file=sys.stderr)
            disturbed += busy_cores() > BUSY_CORES_MAX
            for workload in (LATENCY, PEAK):
                for path in in_order(list(routes), round_):
                    reports[workload.name, path].append(load(setup, routes[path], workload.flags, flags.seconds))
                    show(workload.name, f"{path:<15}", reports[workload.name, path][-1])
        # Before the declares, whose memory a node may still be giving back afterwards.
        idle = idle_percent(list(nodes.values()))
        for round_ in range(flags.rounds):
            for kind in ("durable", "exclusive"):
                for name, broker in in_order(list(declarers(single, nodes).items()), round_):
                    rate = declare_rate(broker, flags.seconds, durable=kind == "durable")
                    declares[kind, name] = max(declares[kind, name], rate)

    rows = [["What", "Figure", "Best", "Ratio", "Target", "Result"]]
    rows += [message_row(reports, path, metric) for metric in (P50, P99, RATE) for path in routes]
    for (kind, name), rate in declares.items():
        ratio = "" if name == SINGLE else f"{number(rate / declares[kind, SINGLE])} × {SINGLE}"
        rows.append([name, f"{kind} declares/s", number(rate), ratio, "", ""])
    verdict = "met" if idle < IDLE_PERCENT_MAX else "MISSED"
    rows.append(["three idle nodes", "% of a core", number(idle), "", f"< {IDLE_PERCENT_MAX}", verdict])
    print(rig.markdown(rows))
    if disturbed:
        print(f"\nThe host was busy with other work at the start of {disturbed} of {flags.rounds} rounds.")


if __name__ == "__main__":
    rig.run(main)
