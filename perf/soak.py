#!/usr/bin/env python3
"""Mixed load with churn, slow consumers and kill -9, accounting for every message and watching for growth."""

import json
import random
import signal
import statistics
import struct
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle

import amqp
import rig
from cluster import NAMES, cluster, wait_until_ready
from replicated import wait_for_members, wait_until
from rig import MIB, Broker, Failure

STAMP = struct.Struct(">Q")
BATCH = 50
BODY_SIZES = [8, 200, 200, 1000, 5000]
LARGE_BODY = 300_000
# A publisher waits while this many of its messages are unconsumed, so that a healthy broker has no reason to grow.
BACKLOG_MAX = 10_000
DRAIN_SECONDS = 60
# How long a killed node of a cluster stays down at most, while the others serve.
DOWN_SECONDS_MAX = 3
QUORUM_QUEUE = "quorum"
SAMPLES = 30
# The end of the undisturbed half may use this much more than its start, plus the slack of each resource.
GROWTH_MAX = 1.25
RESOURCES = {"Resident MiB": 16, "Descriptors": 20, "Disk MiB": 128}
CHURN_ARGUMENTS = [{"x-message-ttl": 60_000}, {"x-max-length": 5}, {"x-max-priority": 3}]


class Away(Exception):
    """A publish was nacked or a consumer cancelled, as they are while their queue's node is down."""


@dataclass
class Stream:
    """One publisher's messages through one durable queue. Each has a number, from which its body follows."""

    queue: str
    arguments: amqp.Arguments
    consumers: int
    # How long a consumer works on each message.
    pause: float = 0
    # The node that has its messages, unless it is the quorum queue.
    home: str | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)
    # By number: whether it has come without the redelivered mark, and whether a consumer has acknowledged it.
    delivered: bytearray = field(default_factory=bytearray)
    done: bytearray = field(default_factory=bytearray)
    # Confirmed, and not yet acknowledged by a consumer.
    owed: set[int] = field(default_factory=set)
    # Unconfirmed when their publisher left a node of a cluster. Its messages through the next node may overtake them.
    in_doubt: set[int] = field(default_factory=set)
    counts: Counter[str] = field(default_factory=Counter)

    def take_numbers(self) -> range:
        with self.lock:
            self.delivered.extend(bytes(BATCH))
            self.done.extend(bytes(BATCH))
            self.counts["published"] += BATCH
            return range(len(self.done) - BATCH, len(self.done))

    def confirm(self, number: int) -> None:
        with self.lock:
            self.counts["confirmed"] += 1
            if not self.done[number]:
                self.owed.add(number)

    def deliver(self, body: bytes, redelivered: bool) -> int:
        number: int = STAMP.unpack_from(body)[0]
        with self.lock:
            if number >= len(self.done) or body != body_of(number):
                raise Failure(f"{self.queue}: message {number} is damaged")
            if self.delivered[number] and not redelivered:
                raise Failure(f"{self.queue}: message {number} came again and was not marked as redelivered")
            self.counts["redelivered"] += redelivered
            self.delivered[number] |= not redelivered
        return number

    def finish(self, number: int) -> None:
        with self.lock:
            self.counts["consumed"] += not self.done[number]
            self.done[number] = 1
            self.owed.discard(number)


def body_of(number: int) -> bytes:
    size = LARGE_BODY if number % 5000 == 4999 else BODY_SIZES[number % len(BODY_SIZES)]
    return STAMP.pack(number) * (size // STAMP.size)


def publish_batch(stream: Stream, connection: amqp.Connection, waiting: dict[int, int]) -> None:
    """`waiting` has the messages' numbers by their tags. Each is taken out when it is confirmed."""
    connection.send(b"".join(amqp.publish("", stream.queue, body_of(n), persistent=True) for n in waiting.values()))
    while waiting:
        reply = connection.receive()
        tag, multiple = reply.tag_and_flag()
        if reply.id == amqp.NACK:
            raise Away(f"{stream.queue}: a publish was nacked")
        if reply.id != amqp.ACK or tag not in waiting:
            raise Failure(f"{stream.queue}: method {reply.id} for publish {tag} is not a confirm that was due")
        for confirmed in [each for each in waiting if each <= tag] if multiple else [tag]:
            stream.confirm(waiting.pop(confirmed))


class Soak:
    def __init__(self, nodes: Mapping[str, Broker], rate: int) -> None:
        self.nodes, self.rate, self.is_cluster = nodes, rate, len(nodes) > 1
        # Odd while that node is down. A client may lose its connection, or a queue on that node, only if this moves.
        self.lives: Counter[str | None] = Counter()
        self.publishing = self.running = True
        self.faults: list[str] = []

    def spawn(self, session: Callable[[amqp.Connection], None], home: str | None = None) -> None:
        """Runs `session` again and again, each time on a new connection to any node, which is then dropped."""

        def repeat() -> None:
            while self.running:
                name = random.choice(list(self.nodes))
                life, home_life = self.lives[name], self.lives[home]
                if life % 2 or home_life % 2:
                    time.sleep(0.05)
                    continue
                try:
                    with amqp.Connection(self.nodes[name].uri, wants_cancels=True) as connection:
                        session(connection)
                except OSError as error:
                    if self.lives[name] == life and self.running:
                        self.faults.append(f"a connection failed while node {name} was up: {error}")
                        return
                except (Away, amqp.Refused) as error:
                    if (home == name or self.lives[home] == home_life) and self.running:
                        self.faults.append(f"on node {name}: {error}")
                        return
                except (Failure, struct.error) as error:
                    self.faults.append(f"on node {name}: {error}")
                    return

        threading.Thread(target=repeat, daemon=True).start()

    def publish(self, stream: Stream, connection: amqp.Connection) -> None:
        connection.call(amqp.select_confirms())
        sent = 0
        for _ in range(random.randrange(10, 1000)):
            time.sleep(BATCH / self.rate)
            if not self.publishing or len(stream.owed) > BACKLOG_MAX:
                continue
            waiting = dict(enumerate(stream.take_numbers(), sent + 1))
            sent += len(waiting)
            try:
                publish_batch(stream, connection, waiting)
            finally:
                if self.is_cluster:
                    stream.in_doubt.update(waiting.values())

    def consume(self, stream: Stream, connection: amqp.Connection) -> None:
        connection.call(amqp.qos(random.choice([1, 20, 500])))
        connection.call(amqp.consume(stream.queue))
        newest = -1
        for _ in range(random.randrange(100, 5000)):
            reply = connection.receive()
            if reply.id == amqp.CANCEL:
                raise Away(f"{stream.queue}: a consumer was cancelled")
            tag, redelivered = reply.tag_and_flag()
            number = stream.deliver(reply.body, redelivered)
            if not redelivered:
                if number < newest and number not in stream.in_doubt:
                    raise Failure(f"{stream.queue}: message {number} came after {newest}")
                newest = max(newest, number)
            if stream.pause and self.publishing:
                time.sleep(stream.pause)
            if random.random() < 0.01:
                connection.send(amqp.requeue(tag))
            else:
                # Noted first: the broker may act on an acknowledgement whose sending seems to fail.
                stream.finish(number)
                connection.send(amqp.ack(tag))

    def churn(self, connection: amqp.Connection) -> None:
        """Makes short-lived topology, and leaves with messages waiting and unacknowledged."""
        name = f"churn-{random.getrandbits(64):x}"
        connection.call(amqp.declare_queue(name, random.choice(CHURN_ARGUMENTS), exclusive=True))
        connection.call(amqp.declare_exchange(name, "topic"))
        connection.call(amqp.bind(name, name, "*.up.#"))
        connection.call(amqp.bind(name, "amq.topic", f"{name}.*"))
        connection.call(amqp.select_confirms())
        for _ in range(10):
            connection.call(amqp.publish(name, "site.up", name.encode()))
        if connection.call(amqp.get(name)).body != name.encode():
            raise Failure("a message did not reach a new queue")
        connection.call(amqp.delete_exchange(name))
        time.sleep(0.02)

    def declare(self, streams: list[Stream]) -> None:
        """The nodes take the classic queues in turn. A queue lives on the node through which it was declared."""
        homes = cycle(self.nodes)
        for stream in streams:
            stream.home = None if stream.queue == QUORUM_QUEUE else next(homes)
            with amqp.Connection(self.nodes[stream.home or NAMES[0]].uri) as connection:
                connection.call(amqp.declare_queue(stream.queue, stream.arguments, durable=True))
        if self.is_cluster:
            self.wait_until_whole()

    def wait_until_whole(self) -> None:
        """Until every node reaches every queue, and the cluster can spare any node."""

        def all_see_all() -> bool:
            views = (json.loads(node.request("/api/cluster"))["nodes"] for node in self.nodes.values())
            return all((it["role"], it["state"], it["ready"]) == ("voter", "up", True) for view in views for it in view)

        wait_until(all_see_all, "the nodes see each other as ready")
        wait_for_members(self.nodes[NAMES[0]], QUORUM_QUEUE)

    def restart(self, name: str) -> None:
        node = self.nodes[name]
        self.lives[name] += 1
        node.stop(signal.SIGKILL)
        if self.is_cluster:
            time.sleep(random.uniform(0, DOWN_SECONDS_MAX))
            node.start()
            wait_until_ready([node])
            self.wait_until_whole()
        else:
            node.start()
        self.lives[name] += 1

    def drain(self, streams: list[Stream]) -> None:
        self.publishing = False
        # A publisher may be in the middle of a batch.
        time.sleep(1)
        deadline = time.monotonic() + DRAIN_SECONDS
        while any(stream.owed for stream in streams) and time.monotonic() < deadline and not self.faults:
            time.sleep(0.1)
        self.running = False
        if not self.faults:
            self.faults += [f"{s.queue}: {len(s.owed)} lost, the first being {min(s.owed)}" for s in streams if s.owed]


def growth(node: str, samples: list[list[float]]) -> list[str]:
    third, faults = len(samples) // 3, []
    for (name, slack), values in zip(RESOURCES.items(), zip(*samples, strict=True), strict=True):
        first, last = statistics.median(values[:third]), statistics.median(values[-third:])
        if last > first * GROWTH_MAX + slack:
            faults.append(f"on node {node}: {name} grew from {first:.0f} to {last:.0f}")
    return faults


def main() -> None:
    parser = rig.parser(__doc__)
    parser.add_argument("--seconds", type=rig.positive, default=1800, help="default: %(default)s")
    parser.add_argument("--nodes", type=int, choices=[1, len(NAMES)], default=1, help="default: %(default)s")
    parser.add_argument("--kills", type=int, default=10, help="all in the first half (default: %(default)s)")
    parser.add_argument(
        "--rate", type=rig.positive, default=3000, help="msg/s of a queue at most (default: %(default)s)"
    )
    flags = parser.parse_args()
    if flags.kills < 0:
        parser.error("--kills cannot be negative")
    streams = [
        Stream("classic", {}, consumers=3),
        Stream(QUORUM_QUEUE, {"x-queue-type": "quorum", "x-delivery-limit": -1}, consumers=2),
        Stream("single", {}, consumers=1),
        Stream("slow", {}, consumers=2, pause=0.01),
    ]

    setup = rig.prepare(flags)
    with ExitStack() as stack:
        if flags.nodes == 1:
            soak = Soak({NAMES[0]: stack.enter_context(setup.broker())}, flags.rate)
        else:
            soak = Soak(stack.enter_context(cluster(setup)), flags.rate)
        soak.declare(streams)
        soak.spawn(soak.churn)
        for stream in streams:
            soak.spawn(partial(soak.publish, stream), stream.home)
            for _ in range(stream.consumers):
                soak.spawn(partial(soak.consume, stream), stream.home)

        # A restart would hide a leak, so the second half runs undisturbed.
        events = [(random.uniform(0, flags.seconds / 2), True) for _ in range(flags.kills)]
        events += [(flags.seconds * (sample + 1) / SAMPLES, False) for sample in range(SAMPLES)]
        samples: dict[str, list[list[float]]] = defaultdict(list)
        began, victims = time.monotonic(), cycle(soak.nodes)
        print("".join(f"{heading:>14}" for heading in ["Node", "Seconds", "Kills", "Consumed", *RESOURCES]))
        for at, kill in sorted(events):
            time.sleep(max(0, began + at - time.monotonic()))
            if soak.faults:
                break
            if kill:
                soak.restart(next(victims))
                continue
            consumed = sum(stream.counts["consumed"] for stream in streams)
            for name, node in soak.nodes.items():
                sample = [node.memory() / MIB, node.descriptors(), node.disk() / MIB]
                if at > flags.seconds / 2:
                    samples[name].append(sample)
                values = [at, soak.lives[name] // 2, consumed, *sample]
                print(f"{name:>14}" + "".join(f"{value:>14,.0f}" for value in values), flush=True)
        soak.drain(streams)
        faults = list(soak.faults) or [fault for name in samples for fault in growth(name, samples[name])]

    columns = ["published", "confirmed", "consumed", "redelivered"]
    rows = [[stream.queue, *(f"{stream.counts[column]:,}" for column in columns)] for stream in streams]
    print(f"\n{rig.markdown([['queue', *columns], *rows])}\n")
    if faults:
        raise Failure("; ".join(faults))
    print("Every confirmed message was consumed. Memory, descriptors and disk grew by no more than is allowed.")


if __name__ == "__main__":
    rig.run(main)
