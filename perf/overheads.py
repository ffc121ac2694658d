#!/usr/bin/env python3
"""Measures a hop between two reactors, the cost of a scrape every second, and how late an expiry is."""

import os
import statistics
import threading
import time
from dataclasses import replace

import amqp
import rig
from rig import Broker, Rig

ROUNDS = 3
STEADY = "--autoack --rate 10000 --size 256 --time 2"
PEAK_MESSAGES = 3_000_000


def scrape(broker: Broker, done: threading.Event) -> None:
    while not done.wait(1):
        broker.request("/metrics")


def figures(setup: Rig, is_scraped: bool) -> tuple[float, float, float]:
    """Both percentiles at a steady rate, and the CPU time of a message at the peak."""
    with setup.broker() as broker:
        done = threading.Event()
        scraper = threading.Thread(target=scrape, args=(broker, done))
        if not is_scraped:
            done.set()
        scraper.start()
        try:
            latency = setup.load(broker.uri, STEADY)["latency_us"]
            before = broker.cpu_seconds()
            setup.load(broker.uri, f"--autoack --pmessages {PEAK_MESSAGES}")
            return latency["p50"], latency["p99"], (broker.cpu_seconds() - before) / PEAK_MESSAGES * 1e9
        finally:
            done.set()
            scraper.join()


def lateness(setup: Rig) -> list[float]:
    """The milliseconds by which a short-lived message behind a long-lived one is late in its dead-letter queue."""
    late = []
    with setup.broker() as broker, amqp.Connection(broker.uri) as client:
        client.call(amqp.declare_queue("dead"))
        client.call(amqp.declare_queue("q", {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}))
        client.call(amqp.consume("dead"))
        client.send(amqp.publish_expiring("q", 60_000))
        for _ in range(10):
            began = time.monotonic()
            client.call(amqp.publish_expiring("q", 200))
            late.append((time.monotonic() - began) * 1000 - 200)
    return late


def main() -> None:
    one = rig.prepare(rig.parser(__doc__).parse_args())
    # It keeps the connections where they are, so every message crosses.
    os.environ["LEVERET_PLACEMENT"] = "remote"
    cases = {
        "One reactor": (one, False),
        "One reactor, scraped": (one, True),
        "Two reactors on one core": (replace(one, broker_cores=f"{one.broker_cores},{one.broker_cores}"), False),
    }
    rounds = [[figures(*case) for case in cases.values()] for _ in range(ROUNDS)]
    rows = [["Case", "p50 µs", "p99 µs", "CPU ns a message"]]
    for name, runs in zip(cases, zip(*rounds, strict=True), strict=True):
        rows.append([name, *(f"{min(column):,.1f}" for column in zip(*runs, strict=True))])
    print(rig.markdown(rows))
    late = lateness(one)
    print(f"\nA 200 ms expiry behind a 60 s one is {statistics.median(late):.1f} ms late, and at most {max(late):.1f}.")


if __name__ == "__main__":
    rig.run(main)
