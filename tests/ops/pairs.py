"""Brokers for the tests of links and of migrate, with a raw AMQP client and the HTTP API."""

import time
from contextlib import ExitStack, contextmanager
from urllib.parse import quote

import requests

import harness
from running import PATIENCE, Broker, reserved_port

QUORUM, STREAM = {"x-queue-type": "quorum"}, {"x-queue-type": "stream"}
EVERYTHING = {"configure": ".*", "write": ".*", "read": ".*"}


def eventually(check):
    """Calls `check` until it returns something true without failing an assertion, and returns that."""
    end = time.monotonic() + PATIENCE
    while True:
        try:
            result = check()
            assert result
            return result
        except AssertionError:
            if time.monotonic() > end:
                raise
        time.sleep(0.02)


def numbered(count):
    return [str(number) for number in range(count)]


class Site:
    """A broker that keeps its AMQP port and its data when it is started again."""

    def __init__(self, home, config, port, env):
        home.mkdir(exist_ok=True)
        self.home, self.config, self.env, self.clients = home, config, env, []
        self.address = f"127.0.0.1:{port}"
        self.uri = f"amqp://guest:guest@{self.address}"
        self.http = requests.Session()
        self.http.trust_env = False
        self.start()

    def start(self):
        self.broker = Broker(self.home, self.config, self.env, amqp=self.address)
        self.http_address = f"127.0.0.1:{self.broker.ports['http']}"
        self.ch = self.channel()

    def stop(self):
        for connection in (connection for client in self.clients for connection in client.connections):
            connection.drop()
        self.clients.clear()
        self.broker.__exit__()

    def crash(self):
        self.broker.kill()
        self.stop()
        self.start()

    def log(self):
        """All that it has logged, once it has stopped."""
        self.stop()
        return "".join(self.broker.log.queue)

    def channel(self, vhost="/", login="guest:guest"):
        self.clients.append(harness.Broker(f"amqp://{login}@{self.address}/{quote(vhost, safe='')}"))
        return self.clients[-1].channel(confirm=True)

    def call(self, method, route, body=None, auth=("guest", "guest")):
        return self.http.request(method, f"http://{self.http_address}/api/{route}", json=body, auth=auth, timeout=60)

    def api(self, method, route, body=None, **options):
        response = self.call(method, route, body, **options)
        assert response.ok, f"{method} {route}: {response.status_code} {response.text}"
        return response.json() if response.content else None

    def get(self, route, **options):
        return self.api("GET", route, **options)

    def user(self, name, tags="", vhost="%2F", password="sesame", **permission):
        self.api("PUT", f"users/{name}", {"password": password, "tags": tags})
        self.api("PUT", f"permissions/{vhost}/{name}", EVERYTHING | permission)
        return name, password

    def vhost(self, name):
        self.api("PUT", f"vhosts/{name}", {})
        self.api("PUT", f"permissions/{name}/guest", EVERYTHING)
        return self.channel(name)

    def shovel(self, value, name="s", **options):
        value = {"src-uri": "amqp://", "dest-uri": "amqp://", "reconnect-delay": 0.1} | value
        self.api("PUT", f"parameters/shovel/%2F/{name}", {"value": value}, **options)

    def shovel_is(self, state, reason=""):
        def matching():
            [shovel] = self.get("shovels")
            assert shovel["state"] == state and reason in shovel.get("reason", ""), shovel
            return shovel

        return eventually(matching)


def fill(ch, queue, bodies=(), arguments=None, **properties):
    """Declares a durable queue, and puts persistent messages in it."""
    ch.put(ch.queue(arguments, queue, durable=True), *bodies, wait=False, delivery_mode=2, **properties)
    assert all(ch.all_confirms())
    return queue


def take_all(ch, queue):
    """Empties a queue faster than gets would."""
    count, tag = ch.depth(queue), ch.consume(queue, no_ack=True)
    messages = ch.deliveries(count)
    ch.cancel(tag)
    return messages


@contextmanager
def sites(folder):
    """Gives a function that starts a broker, by a name for its folder, its config and its variables."""
    with ExitStack() as stack:

        def start(name, config="", env=None):
            site = Site(folder / name, config, stack.enter_context(reserved_port()), env)
            stack.callback(site.stop)
            return site

        yield start
