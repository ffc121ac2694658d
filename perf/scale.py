#!/usr/bin/env python3
"""Checks that time and memory grow in proportion, from a usual size to ten times that. Each run has a new broker."""

import random
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import amqp
import rig
from rig import MIB, Failure

# Ten times the size may cost this many times as much for each item, and still count as linear.
GROWTH_MAX = 2
# Below these, a run at the usual size is mostly noise.
SECONDS_MIN, BYTES_MIN = 0.05, MIB
BOUND_QUEUES = 100


def connections(uri: str, count: int, held: ExitStack) -> None:
    for _ in range(count):
        held.enter_context(amqp.Connection(uri))


def queues(uri: str, count: int, held: ExitStack) -> None:
    held.enter_context(amqp.Connection(uri)).call_all(amqp.declare_queue(f"queue-{n}") for n in range(count))


def bindings(uri: str, count: int, held: ExitStack) -> None:
    connection = held.enter_context(amqp.Connection(uri))
    connection.call_all(amqp.declare_queue(f"queue-{n}") for n in range(BOUND_QUEUES))
    connection.call(amqp.declare_exchange("events", "topic"))
    connection.call_all(amqp.bind(f"queue-{n % BOUND_QUEUES}", "events", f"site{n % 97}.*.{n}") for n in range(count))
    connection.send(amqp.publish("events", "site0.up.0", b"routed"))
    if connection.call(amqp.get("queue-0")).body != b"routed":
        raise Failure("a message was not routed by its binding")


def message(uri: str, size: int, held: ExitStack) -> None:
    connection = held.enter_context(amqp.Connection(uri))
    connection.call(amqp.declare_queue("large"))
    body = random.randbytes(size)
    connection.send(amqp.publish("", "large", body))
    if connection.call(amqp.get("large")).body != body:
        raise Failure(f"a message of {size:,} bytes did not come back whole")


@dataclass
class Dimension:
    build: Callable[[str, int, ExitStack], None]
    count: int
    bytes_each_max: int | None = None


DIMENSIONS = {
    "connections": Dimension(connections, 15_000, 8000),
    "queues": Dimension(queues, 100_000, 2000),
    "bindings": Dimension(bindings, 1_000_000),
    "message-bytes": Dimension(message, 128 * MIB),
}


def measure(setup: rig.Rig, dimension: Dimension, count: int) -> tuple[float, float, int]:
    """The seconds on the clock, the broker's CPU seconds, and the most resident bytes that it gained."""
    with setup.broker() as broker, ExitStack() as held:
        memory, cpu, began = broker.memory(), broker.cpu_seconds(), time.monotonic()
        dimension.build(broker.uri, count, held)
        return time.monotonic() - began, broker.cpu_seconds() - cpu, broker.memory("VmHWM") - memory


def main() -> None:
    parser = rig.parser(__doc__)
    parser.add_argument("dimensions", nargs="*", metavar="WHAT", help=f"of {', '.join(DIMENSIONS)} (default: all)")
    flags = parser.parse_args()
    if unknown := [name for name in flags.dimensions if name not in DIMENSIONS]:
        parser.error(f"there is no dimension {unknown[0]!r}; choose from {', '.join(DIMENSIONS)}")
    setup = rig.prepare(flags)
    rig.raise_descriptor_limit()

    rows, faults = [["What", "Count", "Seconds", "Broker CPU seconds", "Peak MiB gained", "Bytes each"]], []
    for name in flags.dimensions or DIMENSIONS:
        dimension = DIMENSIONS[name]
        runs = {count: measure(setup, dimension, count) for count in (dimension.count // 10, dimension.count)}
        for count, (seconds, cpu, size) in runs.items():
            rows.append(
                [name, f"{count:,}", f"{seconds:.2f}", f"{cpu:.3f}", f"{size / MIB:.1f}", f"{size / count:,.1f}"]
            )
        (_, usual_cpu, usual_size), (_, cpu, size) = runs.values()
        if cpu > 10 * GROWTH_MAX * max(usual_cpu, SECONDS_MIN):
            faults.append(f"time grows faster than {name}")
        if size > 10 * GROWTH_MAX * max(usual_size, BYTES_MIN):
            faults.append(f"memory grows faster than {name}")
        if dimension.bytes_each_max and size > dimension.bytes_each_max * dimension.count:
            faults.append(f"idle {name} take more than {dimension.bytes_each_max:,} bytes each")
    print(rig.markdown(rows))
    if faults:
        raise Failure("; ".join(faults))


if __name__ == "__main__":
    rig.run(main)
