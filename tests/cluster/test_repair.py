"""Repairs and backups through any node."""

import json
import os
import subprocess

import pairs
from messages import PERSISTENT, consume_all, fill, take_all
from processes import eventually
from queues import QUORUM, wait_for_members
from running import PATIENCE, environment, leveret


def fill_quickly(node, queue, bodies, arguments):
    channel = node.connect().channel()
    channel.queue_declare(queue, durable=True, arguments=arguments)
    channel.tx_select()
    for body in bodies:
        channel.basic_publish("", queue, body, PERSISTENT)
    channel.tx_commit()


def test_messages_go_from_a_replicated_queue_to_a_remote_one_and_back_through_a_third_node(cluster):
    bodies = [f"{number:04}".ljust(8000, "x") for number in range(2500)]
    fill_quickly(cluster["a"], "repair-replicated", bodies, QUORUM)
    leader = wait_for_members(cluster["a"], "repair-replicated")
    home, asked = cluster.without(leader)
    fill(home, "repair-remote", [])

    page = asked.get("queues/%2F/repair-replicated/peek?offset=2400&count=3")
    assert [item["payload"] for item in page["items"]] == bodies[2400:2403]
    [message] = asked.admin("find", "repair-replicated", "--match", "body=2345x", "--json")
    assert message["payload"] == bodies[2345]
    assert asked.admin("discard", "repair-replicated", "--match", "body=2345x") == "discarded 1 message\n"
    assert asked.admin("move", "repair-replicated", "repair-remote") == "moved 2499 messages\n"
    assert asked.admin("move", "repair-remote", "repair-replicated", "--match", "body=0x") == "moved 250 messages\n"

    home.kill()
    result = asked.attempt("move", "repair-replicated", "repair-remote")
    assert result.returncode == 1
    assert "unavailable" in result.stderr
    cluster.heal()
    # What was reported is in the log of the members, and not only with the leader.
    leader.kill()
    eventually(lambda: asked.get("queues/%2F/repair-replicated").get("messages"), 250)
    assert consume_all(asked, "repair-replicated") == bodies[::10]
    assert consume_all(asked, "repair-remote") == [it for it in bodies if it[3] != "0" and it != bodies[2345]]


def test_a_move_follows_its_queue_to_the_next_leader(cluster):
    bodies = [str(number) for number in range(3000)]
    fill_quickly(cluster["a"], "repair-failover", bodies, QUORUM)
    leader = wait_for_members(cluster["a"], "repair-failover")
    asked = cluster.without(leader)[0]
    # Such a destination is sent one message at a time, so the move lasts.
    asked.api(
        "PUT", "policies/%2F/slow", {"pattern": "^repair-slow$", "definition": {"overflow": "reject-publish-dlx"}}
    )
    fill(asked, "repair-slow", [])
    command = [os.environ["LEVERET_BIN"], "move", "repair-failover", "repair-slow", "--url", asked.url]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.DEVNULL) as mover:
        eventually(lambda: asked.get("queues/%2F/repair-slow")["messages"] > 0)
        leader.kill()
        asked.api("DELETE", "policies/%2F/slow")
        assert mover.wait(PATIENCE) == 0
    assert list(dict.fromkeys(consume_all(asked, "repair-slow"))) == bodies
    assert take_all(asked, "repair-failover") == []


def test_migrate_reaches_replicated_and_remote_queues(cluster, tmp_path):
    bodies, kinds = pairs.numbered(1200), {"moved-remote": None, "moved-quorum": QUORUM, "moved-stream": pairs.STREAM}
    fill(cluster["b"], "moved-remote", [])
    with pairs.sites(tmp_path) as start:
        old = start("old")
        for queue, arguments in kinds.items():
            pairs.fill(old.ch, queue, bodies, arguments)
        for moved in (len(bodies), 0):
            result = cluster["a"].attempt("migrate", "--from", f"http://{old.http_address}", "--json")
            assert result.returncode == 0, result
            assert [row["moved"] for row in json.loads(result.stdout)["queues"]] == [moved] * 3
    assert consume_all(cluster["c"], "moved-remote") == consume_all(cluster["c"], "moved-quorum") == bodies
    assert [it["payload"] for it in cluster["c"].admin("find", "moved-stream", "--json")] == bodies


def test_a_backup_says_what_it_lacks_and_has_no_members_identity(make_cluster):
    a, b, c = cluster = make_cluster()
    cluster.start()
    fill(a, "of a", ["a"])
    fill(b, "of b", ["b"])
    bodies = [str(number) for number in range(100)]
    fill_quickly(a, "replicated", bodies, QUORUM)
    wait_for_members(a, "replicated")
    first, second = cluster.folder / "first", cluster.folder / "second"
    assert "of a  none: it is on another node" in b.admin("backup", first)
    manifest = b.admin("backup", second, "--json")
    assert manifest == json.loads((second / "backup.json").read_text())
    assert manifest["incomplete_queues"] == [{"vhost": "/", "name": "of a", "reason": "other_node"}]

    a.kill()
    c.kill()
    eventually(lambda: b.get("queues/%2F/replicated").get("state") in ("down", "minority"))
    result = b.attempt("backup", cluster.folder / "cut off")
    assert result.returncode == 1 and "may lack some" in result.stderr
    cluster.heal()

    b.wipe()
    b.data_dir = first
    cluster.heal()
    b.logged("is joining")
    # The node had nothing to give up, so it did not have to find out that the directory is a copy.
    assert "is a copy" not in b.log
    assert take_all(c, "of b") == ["b"]

    for node in cluster:
        node.wipe()
    b.data_dir = second
    assert leveret("cluster", "recover", "--data-dir", second, "--yes").returncode == 0
    cluster.start(b)
    assert (take_all(b, "of b"), take_all(b, "replicated")) == (["b"], bodies)
