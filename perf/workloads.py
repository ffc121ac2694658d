"""The workloads that Leveret is judged by, and their targets."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import amqp
from rig import Failure, Rig

LEVERET, RELAY, OTHER = "leveret", "relay", "other"
RATE, P50, P99 = "msg/s", "p50 µs", "p99 µs"

WARMUP_SECONDS = 1
NEIGHBOUR_MESSAGES = 1_000_000
NEIGHBOUR_TTL_SECONDS = 4
# How far into the measurement the neighbour strikes.
STRIKE_SECONDS = 0.3

Neighbour = Callable[[Rig, str], AbstractContextManager[None]]


@dataclass(frozen=True)
class Target:
    """A bound on Leveret's figure as a multiple of another: an upper one for latency, a lower one for rates."""

    metric: str
    ratio: float | None = None
    against: str = RELAY
    # The workload that the other figure is from, if not the same.
    workload: str | None = None


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    flags: str
    targets: tuple[Target, ...]
    on_relay: bool = True
    neighbour: Neighbour = lambda _rig, _uri: nullcontext()
    # Other brokers fill a neighbour's queue too slowly for it to expire all at once.
    on_others: bool = True


@contextmanager
def neighbour_queue(rig: Rig, uri: str, arguments: amqp.Arguments) -> Iterator[tuple[amqp.Connection, str]]:
    queue = f"bench-neighbour-{os.getpid()}"
    with amqp.Connection(uri) as connection:
        connection.call(amqp.declare_queue(queue, arguments, durable=True))
        try:
            rig.load(uri, f"--consumers 0 --queue {queue} --pmessages {NEIGHBOUR_MESSAGES} --confirm 10000")
            yield connection, queue
            if left := connection.depth(queue):
                raise Failure(f"the neighbour still had {left} messages when the run ended")
        finally:
            connection.call(amqp.delete_queue(queue))


@contextmanager
def purging(rig: Rig, uri: str) -> Iterator[None]:
    with neighbour_queue(rig, uri, {}) as (connection, queue):
        strike = threading.Timer(WARMUP_SECONDS + STRIKE_SECONDS, connection.call, [amqp.purge(queue)])
        strike.start()
        try:
            yield
        finally:
            strike.join()


@contextmanager
def expiring(rig: Rig, uri: str) -> Iterator[None]:
    load_at = time.monotonic() + NEIGHBOUR_TTL_SECONDS - WARMUP_SECONDS - STRIKE_SECONDS
    with neighbour_queue(rig, uri, {"x-message-ttl": NEIGHBOUR_TTL_SECONDS * 1000}):
        if time.monotonic() > load_at:
            raise Failure("the neighbour's queue filled too slowly for its messages to expire during the run")
        time.sleep(max(0, load_at - time.monotonic()))
        yield


STEADY = "--autoack --rate 10000 --size 256"
DURABLE = "--flag persistent --quorum-queue --size 1024"
UNDISTURBED = (Target(P99, 2, LEVERET, "10k"),)

WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("10k", "10,000 msg/s, 256 B", STEADY, (Target(P50, 1.1), Target(P99, 1.5))),
        Workload("100k", "100,000 msg/s, 256 B", "--autoack --rate 100000 --size 256", (Target(P50), Target(P99, 1.5))),
        Workload("500k", "500,000 msg/s, 16 B", "--autoack --rate 500000", (Target(P50, 1.5), Target(P99, 2))),
        Workload("peak", "Peak, 16 B", "--autoack", (Target(RATE, 0.5), Target(RATE, 30, OTHER))),
        Workload("peak-1k", "Peak, 1 KiB", "--autoack --size 1024", (Target(RATE, 0.7),)),
        Workload("acks", "1 KiB, confirms, an ack for each", "--size 1024 --confirm 1000", (Target(RATE, 60, OTHER),)),
        Workload(
            "fanout",
            "Fan-out to 100 queues, 256 B",
            "--autoack --type fanout --queues 100 --size 256",
            (Target(RATE, 100, OTHER),),
            on_relay=False,
        ),
        Workload(
            "topic",
            "Topic, 10,000 bindings and keys, 16 B",
            "--autoack --type topic --bindings 10000",
            (Target(RATE, 0.5, LEVERET, "peak"),),
            on_relay=False,
        ),
        Workload("queues", "100 queues, 16 B", "--autoack --queues 100", (Target(RATE),)),
        Workload("rpc", "Request and reply, 256 B", "--autoack --request-reply --size 256", (Target(P50), Target(P99))),
        Workload(
            "durable",
            "Persistent 1 KiB, quorum, 1,000 in flight",
            f"{DURABLE} --confirm 1000",
            (Target(RATE, 20, OTHER),),
            on_relay=False,
        ),
        Workload(
            "durable-1",
            "Persistent 1 KiB, quorum, one in flight",
            f"{DURABLE} --confirm 1",
            (Target(RATE, 4, OTHER),),
            on_relay=False,
        ),
        Workload(
            "purge", "10,000 msg/s beside a purge of a million", STEADY, UNDISTURBED, on_relay=False, neighbour=purging
        ),
        Workload(
            "expiry",
            "10,000 msg/s beside a million expiring",
            STEADY,
            UNDISTURBED,
            on_relay=False,
            neighbour=expiring,
            on_others=False,
        ),
    ]
}
