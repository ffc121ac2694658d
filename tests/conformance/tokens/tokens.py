"""A broker that trusts the issuer, and ways to log in to it. Only `token_broker` knows how it is started."""

import os
import random
import shlex
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
import requests

import codec
from harness import Broker
from issuer import AUDIENCE, Issuer
from mgmt import path, unique
from wire import Closed

START = shlex.split(os.environ.get("START_BROKER", "")) or [Path(__file__).with_name("start-leveret")]
EVERYTHING = ("configure:*/*", "write:*/*", "read:*/*")

codec.METHODS["connection.update-secret"] = (10, 70, "new_secret:S reason:s")
codec.METHODS["connection.update-secret-ok"] = (10, 71, "")
codec.NAMES[10, 71] = "connection.update-secret-ok"


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def reserve_ports():
    """Returns an AMQP port, and sockets that hold it and the HTTP port.

    The sockets let the broker listen, and keep other suites from choosing its ports before it does. Both are below those
    that the system gives out.
    """
    while True:
        port = random.randrange(16000, 22000)
        with suppress(OSError), ExitStack() as sockets:
            for offset in (0, 10000):
                reserved = sockets.enter_context(socket.socket())
                reserved.bind(("127.0.0.1", port + offset))
                reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            return port, sockets.pop_all()


PORT, RESERVED = (int(os.environ["TOKENS_PORT"]), None) if os.environ.get("TOKENS_PORT") else reserve_ports()


def http(method, route, body=None, token=None):
    """A request with a bearer token, or else as guest."""
    login = {"headers": {"Authorization": f"Bearer {token}"}} if token else {"auth": ("guest", "guest")}
    with requests.Session() as client:
        client.trust_env = False
        return client.request(method, f"http://127.0.0.1:{PORT + 10000}/api/{route}", json=body, timeout=30, **login)


def update_secret(ch, token):
    ch.connection.control.call("connection.update-secret", new_secret=token, reason="refresh")


@contextmanager
def refused(*codes):
    """The channel or the connection must close, with 403 unless other codes are given."""
    with pytest.raises(Closed) as caught:
        yield
    assert caught.value.code in (codes or (403,)), caught.value


class Realm(Broker):
    """A vhost of one test's own. Without a token, channels are guest's."""

    def __init__(self):
        self.name = unique("vhost")
        super().__init__(f"amqp://guest:guest@127.0.0.1:{PORT}/{self.name}")

    def log_in(self, token, user=""):
        return self.channel(confirm=True, response=f"\0{user}\0{token}")


@pytest.fixture(scope="session")
def issuer(tmp_path_factory):
    with Issuer(tmp_path_factory.mktemp("issuer")) as issuer:
        yield issuer
        issuer.shutdown()


@pytest.fixture(scope="session")
def token_broker(issuer, tmp_path_factory):
    ports = PORT, PORT + 10000
    assert not any(map(listening, ports)), f"one of the ports {ports} is taken"
    settings = {
        "AMQP_PORT": ports[0],
        "HTTP_PORT": ports[1],
        "AUDIENCE": AUDIENCE,
        "ISSUER": issuer.url,
        "JWKS_URL": issuer.url + "/keys",
        "JWKS_CA_FILE": issuer.ca_file,
        "BROKER_HOME": tmp_path_factory.mktemp("broker"),
    }
    with subprocess.Popen(START, env={**os.environ, **{k: str(v) for k, v in settings.items()}}) as process:
        try:
            end = time.monotonic() + 300
            while not all(map(listening, ports)):
                assert process.poll() is None and time.monotonic() < end, "the broker did not start"
                time.sleep(0.1)
            yield
        finally:
            process.terminate()


@pytest.fixture
def realm(token_broker):
    realm = Realm()
    assert http("PUT", path("vhosts", realm.name), {}).ok
    assert http("PUT", path("permissions", realm.name, "guest"), {"configure": ".*", "write": ".*", "read": ".*"}).ok
    yield realm
    for connection in realm.connections:
        connection.drop()
    http("DELETE", path("vhosts", realm.name))
