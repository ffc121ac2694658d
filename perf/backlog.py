#!/usr/bin/env python3
"""Fills one queue with persistent messages, restarts the broker, and drains it: memory, disk and time to serve."""

import signal
import time

import amqp
import rig
from rig import MIB, Failure

QUEUE = "backlog"


def main() -> None:
    parser = rig.parser(__doc__)
    parser.add_argument("--messages", type=rig.positive, default=10_000_000, help="default: %(default)s")
    parser.add_argument("--size", type=rig.positive, default=200, help="bytes in a body (default: %(default)s)")
    flags = parser.parse_args()
    setup, common = rig.prepare(flags), f"--queue {QUEUE} --size {flags.size}"

    rows = [["Step", "Seconds", "msg/s", "Peak resident MiB", "Disk MiB"]]
    with setup.broker() as broker:

        def record(step: str, seconds: float, rate: float | None = None) -> None:
            sizes = [f"{size / MIB:,.0f}" for size in (broker.memory("VmHWM"), broker.disk())]
            rows.append([step, f"{seconds:.3f}", f"{rate:,.0f}" if rate else "", *sizes])

        fill = setup.load(broker.uri, f"{common} -y 0 -C {flags.messages} --flag persistent --confirm 10000 --keep")
        record(f"Fill with {flags.messages:,} of {flags.size} B", fill["seconds"], fill["confirmed_per_second"])

        # The kill comes first, while the log still has the most to replay.
        for how in (signal.SIGKILL, signal.SIGTERM):
            broker.stop(how)
            began = time.monotonic()
            broker.start()
            with amqp.Connection(broker.uri) as connection:
                first = connection.call(amqp.get(QUEUE))
                record(f"Start after {how.name}, to the first message", time.monotonic() - began)
                if first.id != amqp.GET_OK:
                    raise Failure(f"the queue was empty after {how.name}")
                connection.send(amqp.requeue(first.tag_and_flag()[0]))
                if (depth := connection.depth(QUEUE)) != flags.messages:
                    raise Failure(f"the queue held {depth:,} messages after {how.name}")

        drain = setup.load(broker.uri, f"{common} -x 0 --expect {flags.messages} --qos 10000 --multi-ack-every 1000")
        record("Drain, checking each message", drain["seconds"], drain["received_per_second"])
    print(rig.markdown(rows))


if __name__ == "__main__":
    rig.run(main)
