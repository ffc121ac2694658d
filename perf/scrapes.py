#!/usr/bin/env python3
"""Checks that a scrape and a health check do not wait behind large listings, and that idle queues take no CPU."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import amqp
import rig
from rig import Failure

URGENT = ["/metrics", "/api/health/checks/alarms", "/health/ready"]
LISTINGS = ["/api/queues", "/api/queues?sort=messages", "/api/bindings", "/api/definitions"]
CLIENTS_FOR_EACH_LISTING = 2
# What the listings may add to the slowest answer.
DELAY_MAX = 0.25
IDLE_SHARE_MAX = 0.005


def slowest_answers(broker: rig.Broker, seconds: float) -> dict[str, float]:
    slowest, end = dict.fromkeys(URGENT, 0.0), time.monotonic() + seconds
    while time.monotonic() < end:
        for path in URGENT:
            began = time.monotonic()
            broker.request(path)
            slowest[path] = max(slowest[path], time.monotonic() - began)
        time.sleep(0.5)
    return slowest


def keep_listing(broker: rig.Broker, path: str, stop: threading.Event) -> None:
    while not stop.is_set():
        broker.request(path)


def main() -> None:
    parser = rig.parser(__doc__)
    parser.add_argument("--queues", type=rig.positive, default=100_000)
    parser.add_argument("--each", type=rig.positive, default=10, metavar="SECONDS", help="the length of each phase")
    flags = parser.parse_args()
    with rig.prepare(flags).broker(spare_core=True) as broker, amqp.Connection(broker.uri) as connection:
        connection.call_all(amqp.declare_queue(f"queue-{n}") for n in range(flags.queues))
        for n in range(flags.queues):
            connection.send(amqp.publish("", f"queue-{n}", b"waiting"))
        connection.depth("queue-0")
        alone = slowest_answers(broker, flags.each)

        cpu = broker.cpu_seconds()
        time.sleep(flags.each)
        idle_share = (broker.cpu_seconds() - cpu) / flags.each

        stop, paths = threading.Event(), LISTINGS * CLIENTS_FOR_EACH_LISTING
        with ThreadPoolExecutor(len(paths)) as pool:
            listings = [pool.submit(keep_listing, broker, path, stop) for path in paths]
            try:
                beside = slowest_answers(broker, flags.each)
            finally:
                stop.set()
        for listing in listings:
            listing.result()

    rows = [[path, f"{alone[path] * 1000:.0f}", f"{beside[path] * 1000:.0f}"] for path in URGENT]
    print(rig.markdown([["Request", "Slowest alone, ms", f"Beside {len(paths)} listings, ms"], *rows]))
    print(f"Idle with {flags.queues:,} queues: {idle_share:.2%} of a core")
    faults = [f"{path} waits behind listings" for path in URGENT if beside[path] > alone[path] + DELAY_MAX]
    if idle_share > IDLE_SHARE_MAX:
        faults.append("the idle broker uses the processor")
    if faults:
        raise Failure("; ".join(faults))


if __name__ == "__main__":
    rig.run(main)
