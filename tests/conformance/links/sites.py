"""Two brokers, and vhosts on them to link: `near` is on the one under test, `far` on the other."""

import os
import time
from urllib.parse import unquote, urlsplit

import pytest

from harness import Broker
from mgmt import Api, eventually, has, path, unique

QUEUES = {"src-queue": "in", "dest-queue": "out"}


class Node(Api):
    """One broker: its HTTP API as the administrator, and its AMQP address."""

    def __init__(self, prefix, port):
        self.amqp = urlsplit(os.environ.get(prefix + "AMQP_URL", f"amqp://guest:guest@127.0.0.1:{port}"))
        http = urlsplit(os.environ.get(prefix + "MANAGEMENT_URL", f"http://guest:guest@127.0.0.1:{port + 10000}"))
        self.root, self.user = f"{http.scheme}://{http.hostname}:{http.port}/api/", unquote(http.username)
        super().__init__(self.user, unquote(http.password))

    def call(self, method, route, body=None, **options):
        return self.http.request(method, self.root + route, json=body, timeout=30, **options)

    def broker(self, vhost):
        return Broker(self.amqp._replace(path="/" + path(vhost)).geturl())


NEAR, FAR = Node("", 5672), Node("OTHER_", 5673)


class Site:
    """A vhost. The test uses `ch`; links log in through `uri`, as a user that only they use."""

    def __init__(self, api):
        self.api, self.name, self.user, self.password = api, unique("vhost"), unique("user"), unique("password")
        address = f"{api.amqp.hostname}:{api.amqp.port}/{self.name}"
        self.uri, self.bare_uri = f"amqp://{self.user}:{self.password}@{address}", f"amqp://{address}"
        self.local_uri = f"amqp:///{self.name}"
        self.broker = api.broker(self.name)

    def create(self):
        self.api.put(self.path("vhosts"))
        self.api.put(path("users", self.user), {"password": self.password, "tags": ""})
        for user in {self.user, self.api.user, unquote(self.api.amqp.username)}:
            self.admit(user)
        self.ch = self.broker.channel(confirm=True)
        return self

    def path(self, collection, *rest):
        return f"{collection}/{path(self.name, *rest)}"

    def admit(self, user=None):
        self.api.put(self.path("permissions", user or self.user), {"configure": ".*", "write": ".*", "read": ".*"})

    def bar(self):
        """Refuses new links until `admit`."""
        self.api.delete(self.path("permissions", self.user))

    def connections(self):
        """The names of the links' connections to this vhost."""
        return {connection["name"] for connection in self.api.get(path("connections", "username", self.user))}

    def cut(self):
        """Closes the links' connections, as an operator would, and waits until they have gone."""

        def gone():
            left = names & self.connections()
            for name in left:
                self.api.call("DELETE", path("connections", name))  # 404 until RabbitMQ's statistics know of it
            return not left

        names = eventually(self.connections)
        eventually(gone)

    # Topology and messages

    def queue(self, name, *bodies, arguments=None):
        self.ch.put(self.ch.queue(arguments, name, durable=True), *bodies, wait=False)
        assert all(self.ch.all_confirms())
        return name

    def exchange(self, name, kind="topic"):
        return self.ch.exchange(kind, name=name, durable=True)

    def sink(self, exchange, key="#", queue="out"):
        """A topic exchange with a queue bound to it."""
        return self.ch.bind(self.queue(queue), self.exchange(exchange), key)

    def routes(self, exchange, key, body="probe", **properties):
        """Publishes, and tells whether any queue took the message."""
        self.ch.publish(exchange, key, body, mandatory=True, **properties)
        return not (self.ch.pending("basic.return") and self.ch.expect("basic.return"))

    def receive(self, queue, count):
        return [self.ch.take(queue) for _ in range(count)]

    def bodies_before(self, queue, marker):
        """Takes messages until `marker` arrives, and returns the bodies that came before it, less probes."""
        return [body for body in iter(lambda: self.ch.take(queue).text, marker) if body != "probe"]

    def gather(self, queue, bodies):
        """Takes messages until each of `bodies` has come at least once."""
        missing = set(bodies)
        while missing:
            missing -= {self.ch.take(queue).text}

    # Shovels

    def shovel(self, source, destination, definition, name="s"):
        value = {"src-uri": source.uri, "dest-uri": destination.uri, "reconnect-delay": 1, **definition}
        self.api.put(self.path("parameters/shovel", name), {"value": value})

    def shovels(self):
        return self.api.get(self.path("shovels"))

    def shovel_runs(self):
        return eventually(lambda: [s for s in self.shovels() if s["state"] == "running"])[0]

    def shovel_ends(self):
        eventually(lambda: self.api.get(self.path("parameters/shovel")) == self.shovels() == [])

    # Federation

    def upstream(self, site, settings=None, name="up"):
        value = {"uri": site.uri, "reconnect-delay": 1, **(settings or {})}
        self.api.put(self.path("parameters/federation-upstream", name), {"value": value})

    def policy(self, pattern, definition, apply_to="all"):
        self.api.put(self.path("policies", "p"), {"pattern": pattern, "definition": definition, "apply-to": apply_to})

    def federate(self, name, site, settings=None):
        """Makes the exchange or queue `name` draw on `site`, and returns the running link."""
        self.upstream(site, settings)
        self.policy(f"^{name}$", {"federation-upstream": "up"})
        return self.links_run(1)[0]

    def links(self):
        return self.api.get(self.path("federation-links"))

    def links_run(self, count):
        def running():
            links = [has(link, {"status": "running"}) for link in self.links()]
            return len(links) == count and links

        return eventually(running)


def stays(check, seconds=0.5):
    """For what must not happen, where no later message can show that it did not."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        assert check()
        time.sleep(0.02)


@pytest.fixture
def make_site():
    sites = []

    def make(node):
        sites.append(Site(node))
        return sites[-1].create()

    yield make
    for site in sites:
        for connection in site.broker.connections:
            connection.drop()
        site.api.call("DELETE", site.path("vhosts"))
        site.api.call("DELETE", path("users", site.user))


@pytest.fixture
def near(make_site):
    return make_site(NEAR)


@pytest.fixture
def far(near, make_site):  # made second, so that links stop before it goes
    return make_site(FAR)
