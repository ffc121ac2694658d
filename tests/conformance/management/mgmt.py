"""What the tests share: an HTTP client, a vhost handle, polling and shape checks."""

import base64
import contextlib
import hashlib
import os
import threading
import time
import uuid
from dataclasses import dataclass
from urllib.parse import quote, unquote, urlsplit

import pika
import pytest
import requests

AMQP_URL = os.environ.get("AMQP_URL", "amqp://guest:guest@127.0.0.1:5672/%2F")
_HTTP = urlsplit(os.environ.get("MANAGEMENT_URL", "http://guest:guest@127.0.0.1:15672"))
API_ROOT = f"{_HTTP.scheme}://{_HTTP.netloc.rpartition('@')[2]}{_HTTP.path.rstrip('/')}/api/"
ADMIN = (unquote(_HTTP.username or "guest"), unquote(_HTTP.password or "guest"))
AMQP_USER = pika.URLParameters(AMQP_URL).credentials.username

# Three of RabbitMQ's default five-second statistics intervals, and some slack.
DEADLINE = 20
NUMBER = (int, float)
QUORUM = {"x-queue-type": "quorum"}


def unique(kind):
    return f"conformance-{kind}-{uuid.uuid4().hex[:10]}"


def path(*segments):
    return "/".join(quote(str(segment), safe="") for segment in segments)


def names(items, key="name"):
    return sorted(item[key] for item in items)


def eventually(check):
    """Call `check` until it returns something true without failing an assertion."""
    end = time.monotonic() + DEADLINE
    while True:
        try:
            result = check()
            assert result, f"still {result!r} after {DEADLINE} s"
            return result
        except AssertionError:
            if time.monotonic() > end:
                raise
        time.sleep(0.05)


def has(actual, expected, where="$"):
    """Assert that a JSON object has these keys; others may be present too.

    An expected value is a literal, a type, a tuple of types or, for a nested
    object, a non-empty dict that is matched in the same way. Wrap a dict in
    `exactly` to forbid further keys. Booleans never pass for numbers.
    """
    assert isinstance(actual, dict), f"{where} is not an object: {actual!r}"
    for key, want in expected.items():
        assert key in actual, f"{where} lacks {key!r}: {actual}"
        got, here = actual[key], f"{where}.{key}"
        if isinstance(want, (type, tuple)):
            assert type(got) in (want if isinstance(want, tuple) else (want,)), f"{here} is {got!r}, not {want}"
        elif type(want) is dict and want:
            has(got, want, here)
        else:
            same = got == want and isinstance(got, bool) == isinstance(want, bool)
            assert same, f"{here} is {got!r}, not {want!r}"
    return actual


class exactly(dict):
    """A dict that `has` compares for equality."""


def password_hash(password, algorithm="sha256"):
    salt = os.urandom(4)
    return base64.b64encode(salt + hashlib.new(algorithm, salt + password.encode()).digest()).decode()


class Api:
    """The HTTP API as one user. The verbs assert success; `call` and `status` do not."""

    def __init__(self, name, password):
        self.http = requests.Session()
        self.http.trust_env = False
        self.http.auth = (name.encode(), password.encode())

    def call(self, method, route, body=None, **options):
        return self.http.request(method, API_ROOT + route, json=body, timeout=30, allow_redirects=False, **options)

    def status(self, method, route, body=None, **options):
        return self.call(method, route, body, **options).status_code

    def _expect(self, statuses, method, route, body=None, **options):
        response = self.call(method, route, body, **options)
        assert response.status_code in statuses, f"{method} {route}: {response.status_code} {response.text}"
        return response

    def get(self, route, **params):
        return self._expect((200,), "GET", route, params=params).json()

    def put(self, route, body=None):
        return self._expect((201, 204), "PUT", route, body or {})

    def post(self, route, body):
        return self._expect((200, 201, 204), "POST", route, body)

    def delete(self, route, **options):
        return self._expect((204,), "DELETE", route, **options)

    def shows(self, route, expected):
        """Wait until the object at `route` matches, as statistics may lag."""
        return eventually(lambda: has(self.get(route), expected))


@dataclass
class User:
    name: str
    password: str

    def __post_init__(self):
        self.api = Api(self.name, self.password)


class Vhost:
    """Sets things up in one vhost as the administrator, and opens AMQP connections to it."""

    def __init__(self, admin, name):
        self.admin, self.name = admin, name
        self._connections, self._channel = [], None

    def path(self, collection, *rest):
        return path(collection, self.name, *rest)

    def grant(self, user, configure=".*", write=".*", read=".*"):
        self.admin.put(
            self.path("permissions", getattr(user, "name", user)),
            {"configure": configure, "write": write, "read": read},
        )
        return user

    def admit_suite(self):
        for name in {ADMIN[0], AMQP_USER}:
            self.grant(name)

    def queue(self, name, arguments=None):
        self.admin.put(self.path("queues", name), {"durable": True, "arguments": arguments or {}})

    def exchange(self, name, kind="direct", arguments=None):
        self.admin.put(self.path("exchanges", name), {"type": kind, "durable": True, "arguments": arguments or {}})

    def bind(self, source, destination, key="", arguments=None, to="q"):
        return self.admin.post(
            self.path("bindings", "e", source, to, destination), {"routing_key": key, "arguments": arguments or {}}
        )

    def sink(self, name):
        """A fanout exchange and a queue, both called `name`, bound together."""
        self.exchange(name, "fanout")
        self.queue(name)
        self.bind(name, name)

    def policy(self, name, pattern, definition, priority=0, apply_to="all", kind="policies"):
        self.admin.put(
            self.path(kind, name),
            {"pattern": pattern, "definition": definition, "priority": priority, "apply-to": apply_to},
        )

    def operator_policy(self, name, pattern, definition, priority=0):
        self.policy(name, pattern, definition, priority, "queues", "operator-policies")

    def policy_of(self, queue):
        """The applied policy's name. RabbitMQ reports it without delay when statistics are off."""
        return self.admin.get(self.path("queues", queue), disable_stats="true").get("policy")

    def connect(self, user=None, **client_properties):
        parameters = pika.URLParameters(AMQP_URL)
        parameters.virtual_host = self.name
        if user:
            parameters.credentials = pika.PlainCredentials(user.name, user.password)
        if client_properties:
            parameters.client_properties = client_properties
        self._connections.append(pika.BlockingConnection(parameters))
        return self._connections[-1]

    def open(self, user=None):
        """A channel on a new connection. It confirms, so a refused publish raises at once."""
        channel = self.connect(user).channel()
        channel.confirm_delivery()
        return channel

    @property
    def channel(self):
        if not (self._channel and self._channel.is_open):
            self._channel = self.open()
        return self._channel

    def send(self, key, *bodies, exchange="", **properties):
        for body in bodies:
            self.channel.basic_publish(exchange, key, body, pika.BasicProperties(**properties))

    def depth(self, queue):
        return self.channel.queue_declare(queue, passive=True).method.message_count

    def drain(self, queue):
        return drain(self.channel, queue)

    def disconnect(self):
        def close_all():
            for connection in self._connections:
                with contextlib.suppress(pika.exceptions.AMQPError):
                    connection.close()

        # A broker that never answers must not hang the clean-up.
        closer = threading.Thread(target=close_all, daemon=True)
        closer.start()
        closer.join(5)


def drain(channel, queue):
    bodies = []
    while (body := channel.basic_get(queue, auto_ack=True)[2]) is not None:
        bodies.append(body.decode())
    return bodies


def numbered(count):
    return [str(n) for n in range(count)]


@contextlib.contextmanager
def channel_error(code):
    with pytest.raises(pika.exceptions.ChannelClosedByBroker) as caught:
        yield
    assert caught.value.reply_code == code


@contextlib.contextmanager
def connection_refused(code):
    """The handshake ends in connection.close. Pika exposes that code only in its message."""
    with pytest.raises(pika.exceptions.AMQPConnectionError) as caught:
        yield
    assert f"({code})" in f"{caught.value} {caught.value!r}"


def close_from_broker(connection):
    """Wait for the broker's connection.close and return it, with reply_code and reply_text."""
    with pytest.raises(pika.exceptions.ConnectionClosedByBroker) as caught:
        end = time.monotonic() + DEADLINE
        while time.monotonic() < end:
            connection.process_data_events(0.1)
    return caught.value


def works(connection):
    return connection.channel().queue_declare("", exclusive=True).method.message_count == 0
