"""What a node stored opens, whole. The directories in tests/data are never made anew."""

import shutil
from pathlib import Path

import pika

from messages import take_all
from processes import eventually

DATA = Path(__file__).parents[1] / "data"


def test_the_rows_the_log_and_the_messages_of_format_3_are_all_there(make_cluster):
    """It is the leader of a, b and c. It was killed with the declare of `uncommitted` in its log alone."""
    cluster = make_cluster("a")
    a = cluster["a"]
    shutil.copytree(DATA / "broker-format-3", a.data_dir)
    assert "04c7e9577d5989d51fcb015945609f81" in a.admin("cluster", "recover", "--data-dir", a.data_dir)
    a.admin("cluster", "recover", "--data-dir", a.data_dir, "--yes")
    cluster.start()

    assert a.nodes("role") == {"a": "voter", "b": "awaited", "c": "awaited"}
    # The transient and the exclusive queue have gone with the restart.
    homes = {"here": "a", "there": "b", "uncommitted": "a"} | {f"sharding: images - leveret@{n} - 0": n for n in "abc"}
    assert {queue["name"]: queue["node"].removeprefix("leveret@") for queue in a.get("queues")} == homes
    assert a.get("queues/%2F/here")["policy"] == "short"
    assert a.get("exchanges/%2F/passing")["durable"] is False
    assert [row["routing_key"] for row in a.get("bindings/%2F/e/events/q/here")] == ["eu.#"]
    assert a.get("vhosts/shop")["description"] == "the shop"
    assert a.get("permissions/shop/clerk")["configure"] == "^$"
    assert a.get("whoami", auth=("clerk", "sesame"))["tags"] == ["monitoring"]
    assert take_all(a, "here") == ["local", "remote", "last"]
    assert not (a.data_dir / "damaged").exists()


def test_the_replicated_queues_of_format_3_are_all_there(make_cluster):
    """It is one of three nodes of 0.2.0. Its first run stopped cleanly and left blocks, and its second was killed.

    Its clock was 70 years ahead, so no deadline passes.
    """
    cluster = make_cluster("a")
    a = cluster["a"]
    shutil.copytree(DATA / "broker-groups-format-3", a.data_dir)
    a.admin("cluster", "recover", "--data-dir", a.data_dir, "--yes")
    cluster.start()
    counts = {"events": 11, "full": 1, "orders": 71, "ranked": 2}
    eventually(lambda: {queue["name"]: queue.get("messages") for queue in a.get("queues")}, counts)

    def peek(route):
        return [item["payload"] for item in a.get(f"{route}/peek?count=100")["items"]]

    assert peek("queues/%2F/events") == [str(number) for number in range(11)]
    assert [(row["name"], row["next_offset"]) for row in a.get("queues/%2F/events/offsets")] == [("billing", 4)]
    eventually(lambda: peek("exchanges/%2F/later"), ["first run", "second run"])
    assert (take_all(a, "ranked"), take_all(a, "full")) == (["high", "low"], ["taken"])

    # The first two were with a consumer, and one of those had been rejected before.
    eventually(lambda: a.get("queues/%2F/orders")["messages_ready"], 71)
    channel = a.channel()
    got = [channel.basic_get("orders", auto_ack=True) for _ in range(3)]
    assert [(body, method.redelivered) for method, _, body in got] == [(b"4", True), (b"5", True), (b"6", False)]
    assert [properties.headers["x-delivery-count"] for _, properties, _ in got[:2]] == [2, 1]
    for message_id in "0", "74", "75":
        channel.basic_publish("", "orders", message_id, pika.BasicProperties(message_id=message_id))
    assert take_all(a, "orders") == [str(number) for number in range(7, 76)]
    assert not (a.data_dir / "damaged").exists()
