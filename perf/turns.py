#!/usr/bin/env python3
"""Runs the jobs that could stall a reactor, and reports its longest turn in each. Each job has a new broker."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack

import amqp
import rig
from rig import Broker, Rig

# A job prepares, yields, and then does what is measured.
Job = Callable[[Rig, Broker, amqp.Connection], Iterator[None]]


def filled(setup: Rig, broker: Broker, client: amqp.Connection, count: int, ttl: int = 0, flags: str = "") -> None:
    client.call(amqp.declare_queue("q", {"x-message-ttl": ttl} if ttl else {}, durable=True))
    setup.load(broker.uri, f"--consumers 0 --queue q --pmessages {count} --confirm 10000 {flags}")


def wait_for_depth(client: amqp.Connection, depth: int) -> None:
    while client.depth("q") != depth:
        time.sleep(0.05)


def purge(setup: Rig, broker: Broker, client: amqp.Connection) -> Iterator[None]:
    filled(setup, broker, client, 1_000_000)
    yield
    client.call(amqp.purge("q"))


def expiry(setup: Rig, broker: Broker, client: amqp.Connection) -> Iterator[None]:
    filled(setup, broker, client, 1_000_000, ttl=4000)
    yield
    wait_for_depth(client, 0)


def requeue(setup: Rig, broker: Broker, client: amqp.Connection) -> Iterator[None]:
    filled(setup, broker, client, 100_000)
    with amqp.Connection(broker.uri) as holder:
        holder.call(amqp.consume("q"))
        for _ in range(100_000):
            holder.receive()
        yield
    wait_for_depth(client, 100_000)


def drops(_setup: Rig, broker: Broker, _client: amqp.Connection) -> Iterator[None]:
    with ExitStack() as held:
        for _ in range(10_000):
            held.enter_context(amqp.Connection(broker.uri))
        yield
    while broker.descriptors() > 100:
        time.sleep(0.05)


def listing(_setup: Rig, broker: Broker, client: amqp.Connection) -> Iterator[None]:
    client.call_all(amqp.declare_queue(f"queue-{n}") for n in range(100_000))
    yield
    broker.request("/api/queues?columns=name,messages")


def importing(_setup: Rig, broker: Broker, _client: amqp.Connection) -> Iterator[None]:
    queues = [{"vhost": "/", "name": f"queue-{n}", "durable": True} for n in range(10_000)]
    binding = {"vhost": "/", "source": "amq.topic", "destination_type": "queue"}
    bindings = [{**binding, "destination": f"queue-{n}", "routing_key": f"*.{n}"} for n in range(10_000)]
    yield
    broker.request("/api/definitions", {"queues": queues, "bindings": bindings})


def compaction(setup: Rig, broker: Broker, client: amqp.Connection) -> Iterator[None]:
    filled(setup, broker, client, 10_000, flags="--flag persistent")
    yield
    setup.load(broker.uri, "--flag persistent --size 4096 --rate 10000 --time 3 --confirm 1000")


JOBS: dict[str, Job] = {
    "Purge of a million": purge,
    "Expiry of a million": expiry,
    "Requeue of 100,000": requeue,
    "10,000 connections drop": drops,
    "Listing of 100,000 queues": listing,
    "Import of 20,000 definitions": importing,
    "Compaction": compaction,
}


def measure(setup: Rig, job: Job) -> list[str]:
    with setup.broker() as broker, amqp.Connection(broker.uri) as client:
        steps = job(setup, broker, client)
        next(steps)
        time.sleep(0.3)
        began = time.time() * 1000
        next(steps, None)
        time.sleep(0.1)
        [reactor] = json.loads(broker.request("/api/reactors"))
    turns = [turn for turn in reactor["long_turns"] if turn["timestamp"] >= began and turn["cpu"] > 250]
    if not turns:
        return ["0", "under 250", ""]
    longest = max(turns, key=lambda turn: turn["cpu"])
    return [str(len(turns)), f"{longest['cpu']:,.0f}", longest["activity"]]


def main() -> None:
    names = [job.__name__ for job in JOBS.values()]
    parser = rig.parser(__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"{', '.join(names)} (default: all)")
    flags = parser.parse_args()
    if unknown := [name for name in flags.jobs if name not in names]:
        parser.error(f"there is no job {unknown[0]}")
    jobs = {title: job for title, job in JOBS.items() if job.__name__ in (flags.jobs or names)}
    setup = rig.prepare(flags)
    rig.raise_descriptor_limit()
    heading = ["Job", "Turns over 250 µs of CPU", "Longest, µs of CPU", "Activity"]
    print(rig.markdown([heading, *([title, *measure(setup, job)] for title, job in jobs.items())]))
    print("\nA reactor remembers its last 64 long turns.")


if __name__ == "__main__":
    rig.run(main)
