"""Brokers with the settings of the files for containers. Only their addresses and paths are replaced."""

import json
import os
import re
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import requests
import yaml

from processes import eventually
from running import PATIENCE, environment, leveret

PACKAGING = Path(__file__).parents[2] / "packaging"
DOCKERFILE = (PACKAGING / "Dockerfile").read_text()
HEALTH_CHECK = json.loads(re.search(r"(?m)^HEALTHCHECK .* CMD (.*)$", DOCKERFILE)[1])
IMAGE_VARIABLES = dict(pair.split("=") for pair in re.search(r"(?m)^ENV (.*)$", DOCKERFILE)[1].split())
SECRETS = {"cluster-secret": "sixteen bytes...", "password": "sesame"}


class Container:
    """Its root directory is a folder, and each of its ports is one of loopback."""

    def __init__(self, cluster, name):
        self.name, self.root = name, cluster.folder / name
        self.ports = {port: cluster.reserve_port() for port in re.search(r"(?m)^EXPOSE (.*)$", DOCKERFILE)[1].split()}

    def relocate(self, text):
        text = re.sub(r"0\.0\.0\.0:(\d+)", lambda found: f"127.0.0.1:{self.ports[found[1]]}", text)
        return f"{self.root}{text}" if text.startswith("/") else text

    def write(self, path, text):
        path = Path(self.relocate(path))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def run(self, stack, variables):
        self.env = {name: self.relocate(value) for name, value in (IMAGE_VARIABLES | variables).items()}
        self.env |= {"LEVERET_HTTP": f"127.0.0.1:{self.ports['15672']}", "LEVERET_PLACEMENT": ""}
        self.write(IMAGE_VARIABLES["LEVERET_CONFIG"], self.relocate((PACKAGING / "container.toml").read_text()))
        self.process = stack.enter_context(subprocess.Popen([os.environ["LEVERET_BIN"]], env=environment(self.env)))
        stack.callback(self.process.kill)

    def execute(self, *command):
        assert command[0] == "leveret"
        return leveret(*command[1:], env=self.env)

    def is_healthy(self):
        return self.execute(*HEALTH_CHECK).returncode == 0

    def probe(self, path):
        with requests.Session() as http:
            http.trust_env = False
            return http.get(f"http://127.0.0.1:{self.ports['15692']}{path}", timeout=PATIENCE).status_code


@pytest.fixture
def run(make_cluster):
    """Starts a container for each host name, with its variables and the secrets in this folder."""
    cluster = make_cluster("")

    def start(hosts, secrets_folder=None):
        containers = {host: Container(cluster, host) for host in hosts}

        def reach(address):
            return f"=127.0.0.1:{containers[address[1]].ports[address[2]]}"

        for host, container in containers.items():
            for name, text in SECRETS.items() if secrets_folder else []:
                container.write(f"{secrets_folder}/{name}", text)
            variables = {name: re.sub(r"=([\w.-]+):(\d+)", reach, value) for name, value in hosts[host].items()}
            container.run(stack, variables)
        for container in containers.values():
            eventually(container.is_healthy)
        return list(containers.values())

    with ExitStack() as stack:
        yield start


def test_the_image_is_healthy_and_takes_commands(run):
    [container] = run({"only": {"RABBITMQ_DEFAULT_USER": "admin", "RABBITMQ_DEFAULT_PASS": "sesame"}})
    assert [user["name"] for user in json.loads(container.execute("leveret", "list", "users", "--json").stdout)] == [
        "admin"
    ]
    assert container.probe("/metrics") == 200
    assert (container.root / "var/lib/leveret/format").exists()
    container.process.terminate()
    assert container.process.wait(PATIENCE) == 0
    assert not container.is_healthy()


def node_count(container):
    return len(json.loads(container.execute("leveret", "cluster", "status", "--json").stdout)["nodes"])


def test_the_compose_file_makes_a_cluster(run):
    given = {"LEVERET_CLUSTER_SECRET": SECRETS["cluster-secret"], "LEVERET_DEFAULT_PASS": SECRETS["password"]}
    text = (PACKAGING / "compose.yaml").read_text()
    text = re.sub(r"\$\{(\w+):[-?]([^}]*)\}", lambda found: given.get(found[1], found[2]), text)
    containers = run({name: service["environment"] for name, service in yaml.safe_load(text)["services"].items()})
    assert [node_count(container) for container in containers] == [3, 3, 3]


def test_the_stateful_set_makes_a_cluster_whose_probes_tell_the_truth(run):
    *_, stateful_set = yaml.safe_load_all((PACKAGING / "kubernetes.yaml").read_text())
    spec = stateful_set["spec"]
    [pod] = spec["template"]["spec"]["containers"]
    names = [f"{stateful_set['metadata']['name']}-{number}" for number in range(spec["replicas"])]
    # The only variable without a value is the pod's name.
    hosts = {
        f"{name}.{spec['serviceName']}": {it["name"]: it.get("value", name) for it in pod["env"]} for name in names
    }
    [secrets_folder] = [mount["mountPath"] for mount in pod["volumeMounts"] if mount["name"] == "secrets"]
    first, *others = run(hosts, secrets_folder)
    paths = [pod[probe]["httpGet"]["path"] for probe in ("startupProbe", "livenessProbe", "readinessProbe")]
    assert (node_count(first), [first.probe(path) for path in paths]) == (3, [200, 200, 200])

    for container in others:
        container.process.kill()
    eventually(lambda: [first.probe(path) for path in paths], [200, 200, 503])
    assert "is not ready" in first.execute(*HEALTH_CHECK).stderr
