"""Three brokers as child processes, to be started, stopped, killed and paused."""

import contextlib
import os
import random
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from urllib.parse import quote

import requests

USER, PASSWORD = "conformance", secrets.token_hex(8)
DEADLINE = 30  # seconds to wait for something that must happen


def path(*segments):
    return "/".join(quote(str(segment), safe="") for segment in segments)


def eventually(probe, expected=True, seconds=DEADLINE):
    """Polls until probe() == expected. A failed assertion or request in it means "not yet"."""
    end = time.monotonic() + seconds
    while True:
        try:
            actual = probe()
            assert actual == expected, f"still {actual!r} after {seconds} s, expected {expected!r}"
            return
        except (AssertionError, requests.RequestException):
            if time.monotonic() >= end:
                raise
        time.sleep(0.1)


class Node:
    def __init__(self, cluster, letter, port):
        self.cluster, self.letter, self.host, self.port = cluster, letter, "127.0.0.1", port
        self.log = cluster.folder / f"{letter}.log"
        self.process = None
        self.name = None  # as the API has it

    def __repr__(self):
        return self.letter

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    def spawn(self, command, env):
        # Nothing of the user's own broker may reach a node.
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(("LEVERET_", "RABBITMQ_"))
        }
        with self.log.open("a") as log:
            return subprocess.Popen(
                command,
                env={**inherited, **env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def start(self):
        """Returns at once, since a node may need its peers to become ready."""
        if not self.running:
            self.process = self.spawn(*self.cluster.command(self))

    def stop(self):
        self.process.terminate()
        self.process.wait(self.cluster.boot_s)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def is_ready(self):
        if not self.running:
            raise RuntimeError(f"node {self} has exited:\n{self.log.read_text(errors='replace')[-2000:]}")
        return self.call("GET", "health/checks/ready-to-serve-clients").status_code == 200

    def call(self, method, route, body=None, timeout=DEADLINE, **options):
        with requests.Session() as http:
            http.trust_env = False
            return http.request(
                method,
                f"http://{self.host}:{self.port + 10000}/api/{route}",
                json=body,
                auth=(USER, PASSWORD),
                timeout=timeout,
                **options,
            )

    def api(self, method, route, body=None, **options):
        """As `call`, but it must succeed. Returns the answer's JSON."""
        response = self.call(method, route, body, **options)
        assert response.ok, f"{method} {route} on {self}: {response.status_code} {response.text}"
        return response.json() if response.content else None

    def get(self, route, **options):
        return self.api("GET", route, **options)

    def sees(self):
        """The names of the nodes that this one takes to be running."""
        return {node["name"] for node in self.get("nodes") if node["running"]}

    def finds_all_fit(self):
        """A node that is running may still be suspect or not ready, and then gets no new queue and no leader."""
        return all(node["state"] == "up" and node["ready"] for node in self.get("cluster")["nodes"])


class Cluster:
    """Three nodes of Leveret on loopback."""

    boot_s = 30  # how long a node may take to start or to stop
    patience_s = DEADLINE  # how long a client may wait for a confirm or a delivery, failover included
    lag_s = 0  # how long after its -ok a definition may be missing on other nodes, or on disk
    keeps_orphans = False  # whether the exclusive queues of a dead node stay until it returns

    def __init__(self, binary, cores=None, placement=""):
        self.binary, self.secret = binary, secrets.token_hex(16)
        self.cores, self.placement = cores, placement
        self.folder = Path(tempfile.mkdtemp(prefix="cluster-"))
        base_port, self.reserved_ports = reserve_ports()
        self.nodes = [Node(self, "abc"[n], base_port + n) for n in range(3)]

    def command(self, node):
        peers = ",".join(f"{peer.letter}={peer.host}:{peer.port + 20000}" for peer in self.nodes)
        flags = [
            "--node",
            node.letter,
            "--peers",
            peers,
            "--amqp",
            f"{node.host}:{node.port}",
            "--data-dir",
            self.folder / node.letter,
        ]
        env = {"LEVERET_CLUSTER_SECRET": self.secret, "LEVERET_DEFAULT_USER": USER, "LEVERET_DEFAULT_PASS": PASSWORD}
        if self.cores:
            flags += ["--cores", self.cores]
        return [self.binary, *flags], {**env, "LEVERET_PLACEMENT": self.placement}

    def start(self, *nodes):
        """Starts or resumes these nodes, and waits until they serve clients."""
        for node in nodes:
            node.start()
            node.resume()
        for node in nodes:
            eventually(node.is_ready, seconds=self.boot_s)
            node.name = node.name or node.get("overview")["node"]

    def heal(self):
        """Brings every node up, and waits until each sees them all."""
        self.start(*self.nodes)
        for node in self.nodes:
            eventually(node.sees, {peer.name for peer in self.nodes}, self.boot_s)
            eventually(node.finds_all_fit, seconds=self.boot_s)

    def named(self, name):
        found = [node for node in self.nodes if node.name == name]
        assert found, f"no node is called {name!r}"
        return found[0]

    def close(self):
        for node in self.nodes:
            if node.running:
                node.kill()
        self.reserved_ports.close()
        # Healing starts a node again, so no case might notice that it had crashed.
        panics = [log[log.index("panicked at") :][:2000] for log in self.logs().values() if "panicked at" in log]
        if not os.environ.get("KEEP"):
            shutil.rmtree(self.folder, ignore_errors=True)
        assert not panics, panics[0]

    def logs(self):
        return {node: node.log.read_text(errors="replace") for node in self.nodes if node.log.exists()}


def reserve_ports():
    """Returns the first of three AMQP ports, and sockets that hold them and those 10000 and 20000 above.

    The sockets let a node listen, and keep other suites from choosing its ports while it is down. All are below the range
    that the system hands out by itself.
    """
    for base_port in random.sample(range(6000, 12000, 3), 100):
        with contextlib.suppress(OSError), contextlib.ExitStack() as sockets:
            for port in (base_port + node + offset for node in range(3) for offset in (0, 10000, 20000)):
                reserved = sockets.enter_context(socket.socket())
                reserved.bind(("127.0.0.1", port))
                reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            return base_port, sockets.pop_all()
    raise RuntimeError("found no free ports")


def from_environment(**options):
    """A cluster of LEVERET_BIN, with reactors on LEVERET_CORES if that is set. It is not yet started."""
    binary = os.environ.get("LEVERET_BIN")
    if not binary or not shutil.which(binary):
        raise RuntimeError("set LEVERET_BIN to the path of the leveret binary")
    return Cluster(binary, cores=os.environ.get("LEVERET_CORES"), **options)
