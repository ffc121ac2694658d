#!/usr/bin/env python3
"""Mixed load with churn, slow consumers and kill -9, accounting for every message and watching for growth."""

import random
import signal
import statistics
import struct
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import amqp
import rig
from rig import MIB, Broker, Failure

STAMP = struct.Struct(">Q")
BATCH = 50
BODY_SIZES = [8, 200, 200, 1000, 5000]
LARGE_BODY = 300_000
# A publisher waits while this many of its messages are unconsumed, so that a healthy broker has no reason to grow.
BACKLOG_MAX = 10_000
DRAIN_SECONDS = 60
SAMPLES = 30
# The end of the undisturbed half may use this much more than its start, plus the slack of each resource.
GROWTH_MAX = 1.25
RESOURCES = {"Resident MiB": 16, "Descriptors": 20, "Disk MiB": 128}
CHURN_ARGUMENTS = [{"x-message-ttl": 60_000}, {"x-max-length": 5}, {"x-max-priority": 3}]


@dataclass
class Stream:
    """One publisher's messages through one durable queue. Each has a number, from which its body follows."""

    queue: str
    arguments: amqp.Arguments
    consumers: int
    # How long a consumer works on each message.
    pause: float = 0
    lock: threading.Lock = field(default_factory=threading.Lock)
    # By number: whether it has come without the redelivered mark, and whether a consumer has acknowledged it.
    delivered: bytearray = field(default_factory=bytearray)
    done: bytearray = field(default_factory=bytearray)
    # Confirmed, and not yet acknowledged by a consumer.
    owed: set[int] = field(default_factory=set)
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


class Soak:
    def __init__(self, broker: Broker, rate: int) -> None:
        self.broker, self.rate = broker, rate
        # Odd while the broker is down. A client may lose its connection only if this moves.
        self.life = 0
        self.publishing = self.running = True
        self.faults: list[str] = []

    def spawn(self, session: Callable[[amqp.Connection], None]) -> None:
        """Runs `session` again and again, each time on a new connection that is then dropped."""

        def repeat() -> None:
            while self.running:
                life = self.life
                if life % 2:
                    time.sleep(0.05)
                    continue
                try:
                    with amqp.Connection(self.broker.uri) as connection:
                        session(connection)
                except OSError as error:
                    if self.life == life and self.running:
                        self.faults.append(f"a connection failed while the broker was up: {error}")
                        return
                except (Failure, amqp.Refused, struct.error) as error:
                    self.faults.append(str(error))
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
            connection.send(
                b"".join(amqp.publish("", stream.queue, body_of(n), persistent=True) for n in waiting.values())
            )
            while waiting:
                reply = connection.receive()
                tag, multiple = reply.tag_and_flag()
                if reply.id != amqp.ACK or tag not in waiting:
                    raise Failure(f"{stream.queue}: method {reply.id} for publish {tag} is not a confirm that was due")
                for confirmed in [each for each in waiting if each <= tag] if multiple else [tag]:
                    stream.confirm(waiting.pop(confirmed))

    def consume(self, stream: Stream, connection: amqp.Connection) -> None:
        connection.call(amqp.qos(random.choice([1, 20, 500])))
        connection.call(amqp.consume(stream.queue))
        newest = -1
        for _ in range(random.randrange(100, 5000)):
            reply = connection.receive()
            tag, redelivered = reply.tag_and_flag()
            number = stream.deliver(reply.body, redelivered)
            if not redelivered:
                if number < newest:
                    raise Failure(f"{stream.queue}: message {number} came after {newest}")
                newest = number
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

    def restart(self) -> None:
        self.life += 1
        self.broker.stop(signal.SIGKILL)
        self.broker.start()
        self.life += 1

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


def growth(samples: list[list[float]]) -> list[str]:
    third, faults = len(samples) // 3, []
    for (name, slack), values in zip(RESOURCES.items(), zip(*samples, strict=True), strict=True):
        first, last = statistics.median(values[:third]), statistics.median(values[-third:])
        if last > first * GROWTH_MAX + slack:
            faults.append(f"{name} grew from {first:.0f} to {last:.0f}")
    return faults


def main() -> None:
    parser = rig.parser(__doc__)
    parser.add_argument("--seconds", type=rig.positive, default=1800, help="default: %(default)s")
    parser.add_argument("--kills", type=int, default=10, help="all in the first half (default: %(default)s)")
    parser.add_argument(
        "--rate", type=rig.positive, default=3000, help="msg/s of a queue at most (default: %(default)s)"
    )
    flags = parser.parse_args()
    if flags.kills < 0:
        parser.error("--kills cannot be negative")
    streams = [
        Stream("classic", {}, consumers=3),
        Stream("quorum", {"x-queue-type": "quorum", "x-delivery-limit": -1}, consumers=2),
        Stream("single", {}, consumers=1),
        Stream("slow", {}, consumers=2, pause=0.01),
    ]

    with rig.prepare(flags).broker() as broker:
        with amqp.Connection(broker.uri) as connection:
            connection.call_all(amqp.declare_queue(stream.queue, stream.arguments, durable=True) for stream in streams)
        soak = Soak(broker, flags.rate)
        soak.spawn(soak.churn)
        for stream in streams:
            soak.spawn(partial(soak.publish, stream))
            for _ in range(stream.consumers):
                soak.spawn(partial(soak.consume, stream))

        # A restart would hide a leak, so the second half runs undisturbed.
        events = [(random.uniform(0, flags.seconds / 2), True) for _ in range(flags.kills)]
        events += [(flags.seconds * (sample + 1) / SAMPLES, False) for sample in range(SAMPLES)]
        began, samples = time.monotonic(), []
        print("".join(f"{heading:>14}" for heading in ["Seconds", "Kills", "Consumed", *RESOURCES]))
        for at, kill in sorted(events):
            time.sleep(max(0, began + at - time.monotonic()))
            if soak.faults:
                break
            if kill:
                soak.restart()
                continue
            sample = [broker.memory() / MIB, broker.descriptors(), broker.disk() / MIB]
            if at > flags.seconds / 2:
                samples.append(sample)
            consumed = sum(stream.counts["consumed"] for stream in streams)
            print("".join(f"{value:>14,.0f}" for value in [at, soak.life // 2, consumed, *sample]), flush=True)
        soak.drain(streams)
        faults = list(soak.faults) or growth(samples)

    columns = ["published", "confirmed", "consumed", "redelivered"]
    rows = [[stream.queue, *(f"{stream.counts[column]:,}" for column in columns)] for stream in streams]
    print(f"\n{rig.markdown([['queue', *columns], *rows])}\n")
    if faults:
        raise Failure("; ".join(faults))
    print("Every confirmed message was consumed. Memory, descriptors and disk grew by no more than is allowed.")


if __name__ == "__main__":
    rig.run(main)
