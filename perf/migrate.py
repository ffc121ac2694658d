#!/usr/bin/env python3
"""Checks `leveret migrate` against a disposable RabbitMQ, all of whose queues it empties.

It gives that broker vhosts, limits, policies, classic and quorum queues, a stream and messages. It then runs the command,
kills that halfway, runs it again, and reads every message from the new broker.
"""

import json
import os
import struct
import subprocess
import time
from urllib.parse import quote, unquote, urlsplit

import amqp
import rig
from rig import Broker, Failure

RUN = f"migrate-{os.getpid()}"
VHOSTS = [f"{RUN}-shop", f"{RUN}/eu", f"{RUN}-logs"]
# Each queue's vhost, name, type and share of the messages.
QUEUES = [
    (VHOSTS[0], "orders", "classic", 0.25),
    (VHOSTS[0], "payments", "quorum", 0.2),
    (VHOSTS[1], "orders", "quorum", 0.15),
    (VHOSTS[1], "mail", "classic", 0.15),
    (VHOSTS[2], "audit", "stream", 0.25),
]
USER, PASSWORD = RUN, "sesame"
BATCH = 1000
TIMEOUT_SECONDS = 300
# The header frame of every message after its sizes: persistent, with a content type and the publisher's user_id.
PROPERTIES = struct.pack(">H", 0b1001_0000_0001_0000) + amqp.short("text/plain") + b"\2" + amqp.short(USER)


def definitions() -> dict[str, list[dict[str, object]]]:
    policy = {"name": "bounded", "pattern": "", "apply-to": "queues", "definition": {"max-length-bytes": 1 << 30}}
    limits: dict[str, object] = {
        "component": "vhost-limits",
        "name": "limits",
        "value": {"max-connections": 5, "max-queues": 2},
    }
    cap = {"pattern": "^mail$", "apply-to": "queues", "priority": 0, "definition": {"message-ttl": 86_400_000}}
    flags = {"durable": True, "auto_delete": False}
    return {
        "vhosts": [{"name": vhost} for vhost in VHOSTS],
        # Only this user has permissions there, and the administrator none.
        "users": [{"name": USER, "password": PASSWORD, "tags": "", "limits": {"max-connections": 9}}],
        "permissions": [{"vhost": it, "user": USER, "configure": ".*", "write": ".*", "read": ".*"} for it in VHOSTS],
        "parameters": [
            *({"vhost": vhost, **limits} for vhost in VHOSTS),
            {"vhost": VHOSTS[1], "component": "operator_policy", "name": "cap", "value": cap},
        ],
        "policies": [{"vhost": vhost, **policy} for vhost in VHOSTS],
        "exchanges": [{"vhost": it, "name": "events", "type": "topic", "arguments": {}, **flags} for it in VHOSTS],
        "queues": [
            {"vhost": vhost, "name": name, "arguments": {"x-queue-type": kind}, **flags}
            for vhost, name, kind, _ in QUEUES
        ],
        "bindings": [
            {"vhost": vhost, "source": "events", "destination": name, "destination_type": "queue"}
            | {"routing_key": f"{name}.*", "arguments": {}}
            for vhost, name, _, _ in QUEUES
        ],
    }


def connect(uri: str, vhost: str) -> amqp.Connection:
    parts = urlsplit(uri)
    return amqp.Connection(f"amqp://{USER}:{PASSWORD}@{parts.hostname}:{parts.port}/{quote(vhost, safe='')}")


def publish(name: str, number: int) -> bytes:
    body = f"{number:0100}".encode()
    start = amqp.method(60, 40, b"\0\0", amqp.short("events"), amqp.short(f"{name}.new"), b"\0")
    return start + amqp.frame(2, struct.pack(">HHQ", 60, 0, len(body)) + PROPERTIES) + amqp.body_frames(body)


def fill(uri: str, vhost: str, name: str, count: int) -> None:
    with connect(uri, vhost) as connection:
        connection.call(amqp.select_confirms())
        for first in range(0, count, BATCH):
            last = min(first + BATCH, count)
            connection.send(b"".join(publish(name, number) for number in range(first, last)))
            waiting = set(range(first + 1, last + 1))
            while waiting:
                reply = connection.receive()
                if reply.id != amqp.ACK:
                    raise Failure(f"the old broker refused a message for {name}")
                tag, is_multiple = reply.tag_and_flag()
                waiting = {it for it in waiting if it > tag} if is_multiple else waiting - {tag}


def check(broker: Broker, vhost: str, name: str, kind: str, count: int) -> int:
    """Returns how many messages came twice."""
    with connect(broker.uri, vhost) as connection:
        depth, following = connection.depth(name), 0
        connection.call(amqp.qos(BATCH))
        connection.call(amqp.consume(name, {"x-stream-offset": "first"} if kind == "stream" else None))
        for tag in range(1, depth + 1):
            reply = connection.receive()
            if (number := int(reply.body)) > following:
                raise Failure(f"{name} in {vhost} has message {number} before {following}")
            following += number == following
            # A stream adds a header, between the first property and the other two.
            has_properties = reply.header[12:] == PROPERTIES or (
                kind == "stream" and reply.header.endswith(PROPERTIES[13:])
            )
            if not has_properties or not reply.fields.endswith(amqp.short("events") + amqp.short(f"{name}.new")):
                raise Failure(f"message {number} of {name} in {vhost} has changed: {reply.fields!r} {reply.header!r}")
            connection.send(amqp.ack(tag))
    if following != count or (kind == "stream" and depth != count):
        raise Failure(f"{name} in {vhost} has {depth} messages, with {following} of the {count} that were published")
    return depth - count


def arrived(broker: Broker) -> int:
    """A queue that is still being made has no figures."""
    return sum(queue.get("messages", 0) for queue in json.loads(broker.request("/api/queues?columns=messages")))


def main() -> None:
    parser = rig.parser(__doc__)
    parser.add_argument("old_http", metavar="URL", help="the old broker's HTTP API, with an administrator's login")
    parser.add_argument("old_amqp", metavar="URI", help="its AMQP address")
    parser.add_argument("--messages", type=rig.positive, default=100_000, help="default: %(default)s")
    flags = parser.parse_args()
    leveret, parts = rig.binary(flags.leveret, "leveret"), urlsplit(flags.old_http)
    setup = rig.Rig(leveret, leveret, flags.broker_cores, flags.load_core, flags.scratch)

    def call(method: str, route: str, body: object = None) -> None:
        login = unquote(f"{parts.username or 'guest'}:{parts.password or 'guest'}")
        rig.request(f"{parts.scheme}://{parts.hostname}:{parts.port}/api/{route}", body, method, login)

    call("POST", "definitions", definitions())
    try:
        counts = [int(flags.messages * share) for *_, share in QUEUES]
        for (vhost, name, _, _), count in zip(QUEUES, counts, strict=True):
            fill(flags.old_amqp, vhost, name, count)
        with setup.broker() as broker:
            command = [str(leveret), "migrate", "--url", broker.http, "--from", flags.old_http]
            print(rig.output([*command, "--dry-run"]))
            with subprocess.Popen(command) as first:
                deadline = time.monotonic() + TIMEOUT_SECONDS
                while arrived(broker) < sum(counts) // 2 and first.poll() is None and time.monotonic() < deadline:
                    time.sleep(0.02)
                first.kill()
            if not 0 < (halfway := arrived(broker)) < sum(counts):
                raise Failure(f"the first run ended with {halfway} messages moved, and not in the middle")
            print(rig.output(command))
            twice = sum(check(broker, *queue[:3], count) for queue, count in zip(QUEUES, counts, strict=True))
            print(f"All {sum(counts)} messages are there, in order. The kill came at {halfway}, and repeated {twice}.")
    finally:
        for route in [*(f"vhosts/{quote(vhost, safe='')}" for vhost in VHOSTS), f"users/{USER}"]:
            call("DELETE", route)


if __name__ == "__main__":
    rig.run(main)
