"""The steps of docs/upgrading.md, from a broker that is built from the previous release's commit."""

import itertools
import os
import shutil
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import pika
import pytest

from messages import PERSISTENT, fill, take_all
from processes import eventually
from queues import QUORUM, wait_for_members
from running import leveret

PROJECT = Path(__file__).parents[2]
PREVIOUS_RELEASE = "f89d228"
SHOVEL = {"src-uri": "amqp://", "src-queue": "orders", "dest-uri": "amqp://", "dest-queue": "drained"}
# Enough that most of them have left memory for the disk.
BACKLOG = [f"{number:010000}" for number in range(300)]

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="session")
def previous_release():
    archive = subprocess.run(["git", "archive", PREVIOUS_RELEASE], cwd=PROJECT, capture_output=True, check=False)
    if archive.returncode != 0:
        pytest.skip(f"this copy of the project lacks the commit {PREVIOUS_RELEASE}")
    target = PROJECT / os.environ.get("CARGO_TARGET_DIR", "target")
    source = target / f"release-{PREVIOUS_RELEASE}"
    source.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-x"], cwd=source, input=archive.stdout, check=True)
    # It shares the compiled dependencies, and has a place of its own for the binary.
    places = {"CARGO_BUILD_BUILD_DIR": str(target), "CARGO_TARGET_DIR": str(source / "target")}
    build = ["cargo", "build", "--quiet", "--locked", "--bin", "leveret", "--examples"]
    subprocess.run(build, cwd=source, env=os.environ | places, check=True)
    return str(source / "target/debug/leveret")


def start_with(binary, node):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LEVERET_BIN", binary)
        node.start()


def serves(node):
    return leveret("ping", "--url", node.url).returncode == 0


def fill_with_everything(node):
    node.api("PUT", "vhosts/shop", {"description": "the shop"})
    node.api("PUT", "users/clerk", {"password": "sesame", "tags": "monitoring"})
    node.api("PUT", "permissions/shop/clerk", {"configure": "^$", "write": ".*", "read": ".*"})
    node.api("PUT", "policies/%2F/lazy", {"pattern": "^deep$", "definition": {"queue-mode": "lazy"}})
    node.api(
        "POST", "definitions", {"parameters": [{"vhost": "/", "component": "shovel", "name": "s", "value": SHOVEL}]}
    )
    channel = node.channel()
    channel.queue_declare("payments", durable=True, arguments=QUORUM)
    channel.queue_declare("orders", durable=True)
    channel.queue_bind("orders", "amq.topic", "eu.#")
    described = pika.BasicProperties(delivery_mode=2, message_id="42", headers={"tenant": "acme"})
    for body in ("acknowledged", "held", "ready"):
        channel.basic_publish("amq.topic", "eu.order", body, described)
        channel.basic_publish("", "payments", body, described)
    for queue in ("orders", "payments"):
        channel.basic_get(queue, auto_ack=True)
        channel.basic_get(queue)
    fill(node, "deep", BACKLOG)


@pytest.fixture
def old_broker(make_cluster, previous_release):
    """Node a, as a single broker of the previous release, with definitions and messages."""
    node = make_cluster()["a"]
    node.peers = []
    start_with(previous_release, node)
    eventually(lambda: node.call("GET", "overview").ok)
    fill_with_everything(node)
    return node


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_a_single_broker_is_upgraded_in_place(old_broker, end):
    node, before = old_broker, old_broker.get("definitions")
    assert leveret("--check", "--config", node.cluster.folder / "a.toml", "--data-dir", node.data_dir).returncode == 0
    getattr(node, end)()
    node.start()
    eventually(lambda: serves(node))

    after = node.get("definitions")
    for kind in ("users", "vhosts", "permissions", "policies", "parameters", "queues", "bindings"):
        assert len(after[kind]) == len(before[kind])
        for entry in before[kind]:
            assert any(entry.items() <= found.items() for found in after[kind]), entry
    assert node.get("whoami", auth=("clerk", "sesame"))["name"] == "clerk"
    eventually(lambda: [shovel["state"] for shovel in node.get("shovels")], ["paused"])
    method, properties, body = node.channel().basic_get("orders", auto_ack=True)
    assert (body, method.redelivered, method.routing_key) == (b"held", True, "eu.order")
    assert (properties.message_id, properties.headers) == ("42", {"tenant": "acme"})
    assert [take_all(node, queue) for queue in ("orders", "payments", "deep")] == [
        ["ready"],
        ["held", "ready"],
        BACKLOG,
    ]


def test_the_way_back_is_the_copy(old_broker, previous_release):
    node, copy = old_broker, old_broker.cluster.folder / "copy"
    node.stop()
    shutil.copytree(node.data_dir, copy)
    node.cluster.start(node)
    node.stop()
    start_with(previous_release, node)
    assert "format" in node.refusal()
    node.cluster.start(node)
    assert take_all(node, "orders") == ["held", "ready"]
    node.stop()

    node.data_dir = copy
    start_with(previous_release, node)
    eventually(lambda: node.call("GET", "overview").ok)
    assert take_all(node, "orders") == ["held", "ready"]


def publish_through_any_node(cluster, confirmed, stop):
    for node in itertools.cycle(cluster):
        with suppress(pika.exceptions.AMQPError, OSError):
            channel = node.channel()
            while not stop.wait(0.01):
                channel.basic_publish("", "payments", str(len(confirmed)), PERSISTENT)
                confirmed.append(str(len(confirmed)))
        if stop.is_set():
            return


def test_it_becomes_a_cluster_whose_nodes_are_replaced_one_by_one(old_broker):
    a, cluster = old_broker, old_broker.cluster
    a.restart()
    a.stop()
    a.peers = cluster.nodes
    cluster.start()
    wait_for_members(a, "payments")

    confirmed, stop = [], threading.Event()
    publisher = threading.Thread(target=publish_through_any_node, args=(cluster, confirmed, stop))
    publisher.start()
    try:
        for node in cluster:
            eventually(lambda node=node: node.call("GET", "health/checks/node-is-quorum-critical").status_code, 200)
            node.admin("cluster", "drain", node.name)
            assert not serves(node)
            node.stop()
            before = len(confirmed)
            eventually(lambda before=before: len(confirmed) > before + 1)
            node.start()
            eventually(lambda node=node: serves(node))
    finally:
        stop.set()
        publisher.join()
    a.admin("cluster", "rebalance")
    taken = list(dict.fromkeys(take_all(a, "payments")))
    assert taken[: len(confirmed) + 2] == ["held", "ready", *confirmed]
    assert take_all(cluster["b"], "deep") == BACKLOG
