"""An issuer that can misbehave, and a broker that trusts it."""

import json
import threading
from contextlib import suppress

import pytest
import requests

import harness
from issuer import AUDIENCE, Issuer, Keys
from running import PATIENCE, Broker
from tokens import EVERYTHING
from wire import ConnectionClosed

SCOPES = (*EVERYTHING, "tag:management")


class CountedKeys(Keys):
    def do_GET(self):
        self.server.fetches += 1
        self.server.is_answering.wait()
        with suppress(OSError):  # the broker may have given up
            if self.server.answer is None:
                return super().do_GET()
            status, document = self.server.answer
            body = json.dumps(document).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(body)


class Provider(Issuer):
    """`answer` is a status and a document to serve in place of the keys."""

    def __init__(self, folder):
        self.fetches, self.answer, self.is_answering = 0, None, threading.Event()
        self.is_answering.set()
        super().__init__(folder)
        self.RequestHandlerClass = CountedKeys

    def __exit__(self, *_):
        self.is_answering.set()
        self.shutdown()
        self.server_close()

    def config(self, **changes):
        table = {"issuer": self.url, "audience": AUDIENCE, "jwks_url": f"{self.url}/keys", "ca": self.ca_file} | changes
        return "[oauth]\n" + "".join(f'{key} = "{value}"\n' for key, value in table.items() if value is not None)


def bearer(token):
    return {"auth": None, "headers": {"Authorization": f"Bearer {token}"}}


class TrustingBroker(Broker):
    def __init__(self, home, config, **options):
        super().__init__(home, 'log.level = "debug"\n' + config, **options)
        self.wire = harness.Broker(f"amqp://guest:guest@127.0.0.1:{self.ports['amqp']}/%2F")

    def stop(self):
        for connection in self.wire.connections:
            connection.drop()
        super().stop()

    def log_in(self, password, user="", **options):
        return self.wire.channel(confirm=True, response=f"\0{user}\0{password}", **options)

    def http(self, method, route, body=None, token=None, **options):
        """A request with a bearer token, or else as guest."""
        options = (bearer(token) if token else {"auth": ("guest", "guest")}) | options
        with requests.Session() as client:
            client.trust_env = False
            url = f"http://127.0.0.1:{self.ports['http']}/api/{route}"
            return client.request(method, url, json=body, timeout=PATIENCE, **options)

    def admits(self, token):
        """Whether a token is let in. AMQP and the HTTP API must agree."""
        status = self.http("GET", "whoami", token=token).status_code
        if status == 200:
            self.log_in(token).connection.close()
            return True
        with pytest.raises(ConnectionClosed) as caught:
            self.log_in(token)
        assert (status, caught.value.code) == (401, 403)
        return False
