"""The nodes of a cluster as child processes, on loopback ports that stay theirs while they are stopped."""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import time
from contextlib import suppress
from functools import partial
from typing import ClassVar

import amqp
import pika
import requests

from network import Network
from running import PATIENCE, environment, leveret


def wait_for(probe, seconds=PATIENCE):
    """Polls until probe() returns, and returns its result. A failed assertion or request means "not yet".

    So does a missing field or row, since the API leaves out the figures that it cannot get.
    """
    end = time.monotonic() + seconds
    while True:
        try:
            return probe()
        except (AssertionError, LookupError, requests.RequestException):
            if time.monotonic() >= end:
                raise
        time.sleep(0.1)


def eventually(probe, expected=True, seconds=PATIENCE):
    """Waits until probe() == expected."""

    def check():
        assert probe() == expected

    wait_for(check, seconds)


class Node:
    """What is in `config`, `flags`, `env` and `peers` counts at its next start."""

    def __init__(self, cluster, name):
        self.cluster, self.name, self.process, self.connections = cluster, name, None, []
        self.data_dir, self.log_path = cluster.folder / name, cluster.folder / f"{name}.log"
        self.log_path.touch()
        self.amqp_port, self.http_port, self.peer_port = (cluster.reserve_port() for _ in range(3))
        self.address = f"127.0.0.1:{cluster.network.add(name, self.peer_port) if cluster.network else self.peer_port}"
        self.url, self.login = f"http://127.0.0.1:{self.http_port}", ("guest", "guest")
        self.config, self.flags, self.env = cluster.config, [], {"LEVERET_CLUSTER_SECRET": cluster.secret}
        # The nodes in its --peers. With none, it runs as a single broker.
        self.peers = cluster.nodes
        self._log_start = 0

    def __repr__(self):
        return self.name

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    @property
    def log(self):
        """All that its latest process has printed."""
        return self.log_path.read_bytes()[self._log_start :].decode(errors="replace")

    def start(self):
        """Returns at once, since a node may need its peers to become ready. One that is paused goes on."""
        if self.running:
            return self.resume()
        config_path = self.cluster.folder / f"{self.name}.toml"
        flags = ["--config", config_path, "--data-dir", self.data_dir, *self.flags]
        flags += ["--amqp", f"127.0.0.1:{self.amqp_port}", "--http", f"127.0.0.1:{self.http_port}"]
        if self.peers:
            flags += ["--node", self.name, "--peers", ",".join(f"{peer}={peer.address}" for peer in self.peers)]
        is_proxied = self.peers and self.cluster.network
        config_path.write_text((f'peer_listen = "127.0.0.1:{self.peer_port}"\n' if is_proxied else "") + self.config)
        self._log_start = self.log_path.stat().st_size
        with self.log_path.open("a") as log:
            command, env = [os.environ["LEVERET_BIN"], *flags], environment({"LEVERET_PLACEMENT": ""} | self.env)
            self.process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def stop(self):
        self.resume()
        self.process.terminate()
        assert self.process.wait(PATIENCE) == 0

    def kill(self):
        self.process.kill()
        self.process.wait()

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def wipe(self):
        """Kills it, and takes its disk away."""
        self.kill()
        shutil.rmtree(self.data_dir)

    def restart(self):
        self.stop()
        self.cluster.start(self)

    def refusal(self):
        """Waits until it exits with a failure, and returns its last line."""
        assert self.process.wait(PATIENCE) == 1
        return self.log.splitlines()[-1]

    def logged(self, text):
        """Waits until its latest process has printed this."""
        eventually(lambda: text in self.log)

    def is_ready(self):
        if not self.running:
            raise RuntimeError(f"node {self} has exited:\n{self.log[-2000:]}")
        return self.call("GET", "health/checks/ready-to-serve-clients").status_code == 200

    def _request(self, method, path, **options):
        with requests.Session() as http:
            http.trust_env = False
            options = {"auth": self.login, "timeout": PATIENCE} | options
            return http.request(method, f"{self.url}/{path}", **options)

    def call(self, method, route, body=None, **options):
        return self._request(method, f"api/{route}", json=body, **options)

    def scrape(self, page):
        return self._request("GET", page).text

    def metrics(self):
        """The text of each value on the page of single objects, by its name and labels."""
        lines = self.scrape("metrics/per-object").splitlines()
        return dict(line.rsplit(" ", 1) for line in lines if not line.startswith("#"))

    def api(self, method, route, body=None, **options):
        """Like `call`, but it must succeed. Returns the answer's JSON."""
        response = self.call(method, route, body, **options)
        assert response.ok, f"{method} {route} on {self}: {response.status_code} {response.text}"
        return response.json() if response.content else None

    def get(self, route, **options):
        return self.api("GET", route, **options)

    def nodes(self, field):
        """One field of each node in the cluster's status, as this node sees it, by name."""
        return {node["name"].removeprefix("leveret@"): node[field] for node in self.get("cluster")["nodes"]}

    def sees_up(self, nodes):
        states = self.nodes("state")
        return all(states[node.name] == "up" for node in nodes)

    def connect(self, login=None, vhost="/", **options):
        """A pika connection without heartbeats, which is closed after the test."""
        credentials = pika.PlainCredentials(*(login or self.login))
        options = {"heartbeat": 0, "socket_timeout": PATIENCE, "stack_timeout": PATIENCE} | options
        parameters = pika.ConnectionParameters("127.0.0.1", self.amqp_port, vhost, credentials, **options)
        self.connections.append(pika.BlockingConnection(parameters))
        return self.connections[-1]

    def connect_py_amqp(self, vhost="/"):
        """By default py-amqp gives up a connection that takes no bytes for a second, as that of a paused publisher does."""
        settings = {socket.TCP_USER_TIMEOUT: 0}
        return amqp.Connection(f"127.0.0.1:{self.amqp_port}", virtual_host=vhost, socket_settings=settings)

    def channel(self, *arguments, **options):
        """A channel with confirms, on a connection of its own."""
        channel = self.connect(*arguments, **options).channel()
        channel.confirm_delivery()
        return channel

    def attempt(self, *arguments):
        """Runs an admin command against this node."""
        env = {"LEVERET_URL": self.url, "LEVERET_USER": self.login[0], "LEVERET_PASSWORD": self.login[1]}
        return leveret(*arguments, env=env)

    def admin(self, *arguments):
        """Like `attempt`, but it must succeed. Returns what it prints, parsed if that is JSON."""
        result = self.attempt(*arguments)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout) if "--json" in arguments else result.stdout


class Cluster:
    """Iterating gives its nodes. With `proxied`, `network` can break their links. `config` is TOML for every node."""

    in_use: ClassVar[list] = []

    def __init__(self, folder, names="abc", proxied=False, config=""):
        self.folder, self.config, self.secret = folder, config, secrets.token_hex(16)
        self.network = Network() if proxied else None
        self.nodes, self._reserved = [], []
        for name in names:
            self.new_node(name)

    def __iter__(self):
        return iter(self.nodes)

    def __getitem__(self, name):
        return next(node for node in self if node.name == name.removeprefix("leveret@"))

    def __enter__(self):
        self.in_use.append(self)
        return self

    def __exit__(self, *_):
        self.in_use.remove(self)
        for node in self:
            if node.running:
                node.kill()
        for reserved in self._reserved:
            reserved.close()
        if self.network:
            self.network.close()
        self._check_for_panics()

    def _check_for_panics(self):
        assert [line for node in self for line in node.log_path.read_text().splitlines() if "panicked" in line] == []

    def reserve_port(self, port=0):
        """The socket that stays bound keeps the system from giving the port to anybody else, and lets a node listen."""
        self._reserved.append(reserved := socket.socket())
        reserved.bind(("127.0.0.1", port))
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return reserved.getsockname()[1]

    def new_node(self, name):
        """It is in the --peers of later starts. It is neither started, nor added to a cluster that has been formed."""
        self.nodes.append(Node(self, name))
        return self.nodes[-1]

    def without(self, node):
        return [other for other in self if other is not node]

    def roles(self):
        """The leader of the definitions, and then the other nodes."""

        def agreed_leader():
            names = {node.get("cluster")["leader"] for node in self}
            assert len(names) == 1 and None not in names
            return self[names.pop()]

        leader = wait_for(agreed_leader)
        return leader, *self.without(leader)

    def start(self, *nodes):
        """Starts or resumes these nodes, or all, and waits until they are ready and see each other up. Returns them."""
        nodes = nodes or tuple(self)
        for node in nodes:
            node.start()
        for node in nodes:
            eventually(node.is_ready)
        if len(nodes) > 1:
            for node in nodes:
                eventually(partial(node.sees_up, nodes))
        return nodes

    def heal(self):
        """Mends the network and brings every node up. Waits until each sees all the others up and ready."""
        if self.network:
            self.network.heal()
        for node in self.start():
            eventually(lambda node=node: {*node.nodes("state").values(), *node.nodes("ready").values()}, {"up", True})

    def end_test(self):
        """Closes the test's connections, and fails if a node has panicked."""
        self.network.heal()
        for node in self:
            if node.running:
                node.resume()
        for node in self:
            while node.connections:
                with suppress(pika.exceptions.AMQPError):
                    node.connections.pop().close()
        self._check_for_panics()
