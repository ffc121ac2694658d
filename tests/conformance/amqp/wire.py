"""A synchronous raw-socket client for what pika hides: frame order, error details, field types.

It never sends anything on its own except close-ok, and it checks the framing of all it reads.
"""

import socket
import struct
import time
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

from codec import (
    BODY,
    HEADER,
    HEARTBEAT,
    METHOD,
    PROTOCOL_HEADER,
    frame,
    header_frame,
    method_frame,
    plain,
    read_header,
    read_method,
    to_bytes,
)

PATIENCE = 10  # seconds to wait for something that must happen
CAPABILITIES = {"consumer_cancel_notify": True, "authentication_failure_close": True}
WITH_CONTENT = ("basic.deliver", "basic.get-ok", "basic.return")


class Closed(Exception):
    """The broker sent channel.close or connection.close."""

    def __init__(self, close):
        super().__init__(f"{close.reply_code} {close.reply_text}")
        self.code, self.text = close.reply_code, close.reply_text
        self.cause = (close.class_id, close.method_id)


class ChannelClosed(Closed):
    pass


class ConnectionClosed(Closed):
    pass


class Disconnected(Exception):
    """The broker closed the socket."""


class Method(SimpleNamespace):
    """A method from the broker. Those with content also have .body and .properties."""

    @property
    def text(self):
        return self.body.decode()

    @property
    def typed_headers(self):
        return self.properties.get("headers", {})

    @property
    def headers(self):
        return plain(self.typed_headers)


def texts(messages):
    return [message.text for message in messages]


def eventually(probe, expected=True):
    """Polls until probe() == expected, and fails when patience runs out."""
    deadline = time.monotonic() + PATIENCE
    while (actual := probe()) != expected:
        assert time.monotonic() < deadline, f"still {actual!r}, expected {expected!r}"
        time.sleep(0.01)


class Connection:
    def __init__(self, url, names=None, mirrors=None):
        url = urlsplit(url)
        self.user, self.password = unquote(url.username or "guest"), unquote(url.password or "guest")
        self.vhost = unquote(url.path[1:]) or "/"
        self.names, self.mirrors = names, mirrors
        self.socket = socket.create_connection((url.hostname, url.port or 5672), PATIENCE)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.buffer, self.frame_max, self.heartbeats = bytearray(), 0, 0
        self.is_open, self.channels = False, {}
        self.control = Channel(self, 0)

    def greet(self):
        self.write(PROTOCOL_HEADER)
        return self.control.expect("connection.start")

    def log_in(self, mechanism="PLAIN", response=None, capabilities=CAPABILITIES):
        self.control.send(
            "connection.start-ok",
            properties={"capabilities": capabilities},
            locale="en_US",
            mechanism=mechanism,
            response=response or f"\0{self.user}\0{self.password}",
        )
        return self.control.expect("connection.tune")

    def open(self, frame_max=None, channel_max=None, heartbeat=0, vhost=None, **login):
        self.greet()
        offer = self.log_in(**login)
        self.frame_max = frame_max or offer.frame_max or 131072
        self.control.send(
            "connection.tune-ok",
            frame_max=self.frame_max,
            heartbeat=heartbeat,
            channel_max=channel_max or offer.channel_max,
        )
        self.control.call("connection.open", virtual_host=vhost or self.vhost)
        self.is_open = True
        return self

    def channel(self, number=None, confirm=False):
        channel = Channel(self, number or max(self.channels) + 1)
        channel.call("channel.open")
        if confirm:
            channel.call("confirm.select")
        return channel

    def close(self):
        self.is_open = False
        self.control.call("connection.close", reply_code=200)

    def drop(self):
        """Closes the socket without a word, as a crashed client does."""
        self.is_open = False
        self.socket.close()

    def write(self, data):
        try:
            self.socket.sendall(data)
        except ConnectionError:
            pass  # the next read reports why the broker hung up

    def read(self, size):
        while len(self.buffer) < size:
            try:
                data = self.socket.recv(1 << 16)
            except ConnectionError:
                data = b""
            if not data:
                self.is_open = False
                raise Disconnected
            self.buffer += data
        data = bytes(self.buffer[:size])
        del self.buffer[:size]
        return data

    def pump(self):
        """Reads one frame and hands it to its channel."""
        kind, number, size = struct.unpack(">BHI", self.read(7))
        assert not self.frame_max or size + 8 <= self.frame_max, "frame above frame_max"
        payload = self.read(size)
        assert self.read(1) == b"\xce", "bad frame end"
        if kind == HEARTBEAT:
            assert (number, size) == (0, 0), "malformed heartbeat"
            self.heartbeats += 1
        else:
            self.channels[number].receive(kind, payload)

    def wait_for_close(self):
        """Reads until ConnectionClosed or Disconnected is raised."""
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            self.pump()
        raise TimeoutError("the connection is still open")


class Channel:
    def __init__(self, connection, number):
        self.connection, self.number = connection, number
        connection.channels[number] = self
        self.inbox = []  # methods that nothing has asked for yet
        self.log = []  # the name of every method received, in order
        self.confirms = {}  # publish number -> True for ack, False for nack
        self.confirmed_through = 0  # every publish up to this one is in confirms
        self.published = None  # how many publishes since confirm.select
        self.answers_close, self.error, self.partial = True, None, None

    # Frames

    def receive(self, kind, payload):
        event = self.partial
        if event is None:
            assert kind == METHOD, f"frame type {kind} where a method was due"
            name, fields = read_method(payload)
            event = Method(name=name, **fields)
            if name in WITH_CONTENT:
                event.size, event.body, self.partial = None, bytearray(), event
                return
        elif event.size is None:
            assert kind == HEADER, f"frame type {kind} where a content header was due"
            event.size, event.properties = read_header(payload)
        else:
            assert kind == BODY, f"frame type {kind} where a body was due"
            event.body += payload
            assert len(event.body) <= event.size, "body longer than announced"
        if self.partial is None:
            self.dispatch(event)
        elif len(event.body) == event.size:
            event.body, self.partial = bytes(event.body), None
            self.dispatch(event)

    def dispatch(self, event):
        self.log.append(event.name)
        if event.name == "connection.close":
            self.connection.is_open = False
            self.send("connection.close-ok")
            raise ConnectionClosed(event)
        if event.name == "channel.close" and self.answers_close:
            self.send("channel.close-ok")
            self.error = ChannelClosed(event)
        elif event.name in ("basic.ack", "basic.nack"):
            tag = event.delivery_tag
            assert 1 <= tag <= (self.published or 0), f"confirm for unknown publish {tag}"
            assert event.multiple or tag not in self.confirms, f"publish {tag} confirmed twice"
            for number in range(self.confirmed_through + 1 if event.multiple else tag, tag + 1):
                self.confirms.setdefault(number, event.name == "basic.ack")
            while self.confirmed_through + 1 in self.confirms:
                self.confirmed_through += 1
        else:
            self.inbox.append(event)

    def wait(self, ready):
        deadline = time.monotonic() + PATIENCE
        while not ready():
            if self.error:
                raise self.error
            assert time.monotonic() < deadline, "the broker never sent what was due"
            self.connection.pump()

    def pending(self, *names):
        return [event for event in self.inbox if event.name in names]

    def expect(self, *names):
        """Removes and returns the oldest method with one of these names, waiting if need be."""
        self.wait(lambda: any(event.name in names for event in self.inbox))
        return self.inbox.pop(next(i for i, e in enumerate(self.inbox) if e.name in names))

    def send(self, name, **fields):
        if name == "confirm.select" and self.published is None:
            self.published = 0
        if name == "queue.declare" and self.connection.mirrors:
            fields = self.connection.mirrors.adjust(fields)
        self.connection.write(method_frame(self.number, name, **fields))

    def call(self, name, **fields):
        self.send(name, **fields)
        return self.expect(name + "-ok")

    def sync(self):
        """A round trip without side effects; raises if something sent earlier was refused."""
        self.call("exchange.declare", exchange="amq.direct", passive=True)

    def close(self):
        self.call("channel.close", reply_code=200)

    # Topology

    def queue(self, arguments=None, name=None, **flags):
        name = self.connection.names.queue() if name is None else name
        name = self.call("queue.declare", queue=name, arguments=arguments, **flags).queue
        if self.connection.mirrors:
            self.connection.mirrors.check(self.connection.vhost, name, {"arguments": arguments, **flags})
        return name

    def exchange(self, type="direct", arguments=None, name=None, **flags):
        name = self.connection.names.exchange() if name is None else name
        self.call("exchange.declare", exchange=name, type=type, arguments=arguments, **flags)
        return name

    def bind(self, queue, exchange, key="", arguments=None):
        self.call("queue.bind", queue=queue, exchange=exchange, routing_key=key, arguments=arguments)
        return queue

    def unbind(self, queue, exchange, key="", arguments=None):
        self.call("queue.unbind", queue=queue, exchange=exchange, routing_key=key, arguments=arguments)

    def link(self, source, destination, key="", arguments=None):
        self.call("exchange.bind", source=source, destination=destination, routing_key=key, arguments=arguments)

    def depth(self, queue):
        return self.call("queue.declare", queue=queue, passive=True).message_count

    def consumers(self, queue):
        return self.call("queue.declare", queue=queue, passive=True).consumer_count

    # Publishing

    def frames(self, exchange, key, body="", mandatory=False, immediate=False, chunk=None, **props):
        body, chunk = to_bytes(body), chunk or self.connection.frame_max - 8
        return [
            method_frame(
                self.number,
                "basic.publish",
                exchange=exchange,
                routing_key=key,
                mandatory=mandatory,
                immediate=immediate,
            ),
            header_frame(self.number, len(body), **props),
            *(frame(BODY, self.number, body[i : i + chunk]) for i in range(0, len(body), chunk)),
        ]

    def publish(self, exchange, key, body="", wait=True, **options):
        """In confirm mode, waits and returns True for an ack or False for a nack."""
        self.connection.write(b"".join(self.frames(exchange, key, body, **options)))
        if self.published is not None:
            self.published += 1
            if wait:
                self.wait(lambda: self.published in self.confirms)
                return self.confirms[self.published]

    def put(self, queue, *bodies, **options):
        """Publishes through the default exchange."""
        return [self.publish("", queue, body, **options) for body in bodies]

    def all_confirms(self):
        self.wait(lambda: len(self.confirms) == self.published)
        return [self.confirms[number + 1] for number in range(self.published)]

    # Consuming

    def get(self, queue, no_ack=False):
        self.send("basic.get", queue=queue, no_ack=no_ack)
        reply = self.expect("basic.get-ok", "basic.get-empty")
        return reply if reply.name == "basic.get-ok" else None

    def drain(self, queue):
        """Empties the queue and returns the bodies."""
        return texts(iter(lambda: self.get(queue, no_ack=True), None))

    def take(self, queue, no_ack=True):
        """Polls for a message that arrives on its own time, such as a dead letter."""
        deadline = time.monotonic() + PATIENCE
        while (message := self.get(queue, no_ack)) is None:
            assert time.monotonic() < deadline, f"nothing arrived in {queue}"
            time.sleep(0.005)
        return message

    def qos(self, count, global_=False):
        self.call("basic.qos", prefetch_count=count, global_=global_)

    def consume(self, queue, tag="", arguments=None, **flags):
        return self.call("basic.consume", queue=queue, consumer_tag=tag, arguments=arguments, **flags).consumer_tag

    def cancel(self, tag):
        return self.call("basic.cancel", consumer_tag=tag).consumer_tag

    def delivery(self):
        return self.expect("basic.deliver")

    def deliveries(self, count):
        """Waits for `count` deliveries and checks that no further one follows."""
        messages = [self.delivery() for _ in range(count)]
        for _ in range(3):
            self.sync()
        assert texts(self.pending("basic.deliver")) == [], f"more than {count} deliveries"
        return messages

    def ack(self, message, multiple=False):
        self.send("basic.ack", delivery_tag=message.delivery_tag, multiple=multiple)

    def nack(self, message, *, requeue, multiple=False):
        self.send("basic.nack", delivery_tag=message.delivery_tag, requeue=requeue, multiple=multiple)

    def reject(self, message, *, requeue):
        self.send("basic.reject", delivery_tag=message.delivery_tag, requeue=requeue)
