#!/usr/bin/env python3
"""Measures a shovel between two Leverets, beside one between two other brokers.

A run fills a durable queue with persistent messages, and times an on-confirm shovel until all are in the other broker.
"""

import argparse
import json
import os
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

import amqp
import rig
from cluster import in_order
from compare import BUSY_CORES_MAX, busy_cores, number
from replicated import judged
from rig import Failure, Rig
from workloads import DURABLE_BYTES, LEVERET, OTHER

QUEUE = f"bench-shovel-{os.getpid()}"
TIMES_THE_OTHER = 10
STALL_SECONDS = 60
POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Pair:
    source: str
    destination: str
    # The source's HTTP API, with a login. The shovel runs there.
    api: str

    def call(self, method: str, body: object = None) -> None:
        parts = urlsplit(self.api)
        url = f"{parts.scheme}://{parts.hostname}:{parts.port}/api/parameters/shovel/%2F/{QUEUE}"
        rig.request(url, body, method, unquote(f"{parts.username or 'guest'}:{parts.password or 'guest'}"))


def rate(setup: Rig, pair: Pair, count: int, size: int) -> float:
    """Messages a second, from the first arrival to the last. Making the connections does not count."""
    with ExitStack() as stack:
        source, destination = (stack.enter_context(amqp.Connection(uri)) for uri in (pair.source, pair.destination))
        for connection in source, destination:
            connection.call(amqp.declare_queue(QUEUE, durable=True))
            stack.callback(connection.call, amqp.delete_queue(QUEUE))
        flags = f"--flag persistent --consumers 0 --confirm 1000 --queue {QUEUE}"
        setup.load(pair.source, flags, "--size", size, "--pmessages", count)
        value = {"src-uri": "amqp://", "src-queue": QUEUE, "dest-uri": pair.destination, "dest-queue": QUEUE}
        pair.call("PUT", {"value": value})
        stack.callback(pair.call, "DELETE")

        began = progressed = time.monotonic()
        arrived = 0
        while arrived < count:
            time.sleep(POLL_SECONDS)
            asked, depth = time.monotonic(), destination.depth(QUEUE)
            if depth == 0:
                began = asked
            if depth > arrived:
                arrived, progressed = depth, asked
            elif asked - progressed > STALL_SECONDS:
                raise Failure(f"the shovel has stopped at {arrived} of {count} messages")
        return count / (time.monotonic() - began)


def main() -> None:
    parser = rig.parser(__doc__)
    parser.add_argument(
        "--other",
        nargs=3,
        metavar=("SOURCE_URI", "DESTINATION_URI", "SOURCE_HTTP"),
        help="two other brokers, on the same cores as Leveret's; the first needs RabbitMQ's shovel plugin",
    )
    for flag, default, meaning in (
        ("--rounds", 3, "for each size"),
        ("--messages", 500_000, "in a run of Leveret"),
        ("--other-messages", 100_000, "in a run of the other"),
    ):
        parser.add_argument(flag, type=rig.positive, default=default, help=f"{meaning} (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print the rates as JSON")
    flags: argparse.Namespace = parser.parse_args()
    setup = rig.prepare(flags)
    is_disturbed = busy_cores() > BUSY_CORES_MAX
    best: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for size in 16, DURABLE_BYTES:
        for round_ in range(flags.rounds):
            with setup.broker() as source, setup.broker() as destination:
                pairs = {LEVERET: (Pair(source.uri, destination.uri, source.http), flags.messages)}
                pairs |= {OTHER: (Pair(*flags.other), flags.other_messages)} if flags.other else {}
                for subject in in_order(list(pairs), round_):
                    measured = rate(setup, *pairs[subject], size)
                    print(f"{subject:<10}{size:>6} B{number(measured):>12} msg/s", file=sys.stderr)
                    best[size][subject] = max(best[size][subject], measured)
    if flags.json:
        print(json.dumps(best))
        return
    rows, target = [["What", "Figure", "Target", "Result"]], f"≥ {TIMES_THE_OTHER} × the other"
    for size, rates in best.items():
        what, ours, theirs = f"Persistent messages of {size} B", rates[LEVERET], rates[OTHER]
        if theirs:
            figure = f"{number(ours)} msg/s, {number(ours / theirs)} × {number(theirs)}"
            rows.append(judged(what, figure, target, ours >= TIMES_THE_OTHER * theirs))
        else:
            rows.append([what, f"{number(ours)} msg/s", target, ""])
    print(rig.markdown(rows))
    if is_disturbed:
        print("\nThe host was busy with other work at the start.")


if __name__ == "__main__":
    rig.run(main)
