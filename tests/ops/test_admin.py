import json
import os
import pty
import socket
import subprocess

import pika
import pytest

from running import PATIENCE, environment, leveret, refusal, until


def table(text):
    return [line.split() for line in text.splitlines()]


@pytest.fixture
def channel(broker):
    with broker.connect() as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        yield channel


def fill(channel, name, count):
    channel.queue_declare(name, durable=True)
    for _ in range(count):
        channel.basic_publish("", name, b"")


def test_status(broker, channel):
    fill(channel, "jobs", 3)
    lines = table(broker.admin("status"))
    for expected in ["alarms none", "messages 3 ready, 0 unacked", "connections 1", "queues 1"]:
        assert expected.split() in lines
    assert "-" not in [word for line in lines for word in line]
    assert json.loads(broker.admin("status", "--json"))["overview"]["queue_totals"]["messages"] == 3


def test_status_shows_an_alarm(start):
    broker = start("memory_limit = 1")
    with broker.connect():
        status = broker.admin("status")
    assert "memory: publishers are blocked" in status
    lines = table(status)
    assert lines[lines.index(["account", "memory"]) + 1][0] == "other"
    assert lines[lines.index(["connection", "user", "memory"]) + 1][3] == "guest"


def test_list_sorts_filters_and_picks_columns(broker, channel):
    for name, count in [("job-a", 1), ("job-b", 2), ("other", 3)]:
        fill(channel, name, count)
    listed = broker.admin("list", "queues", "--name", "job", "--columns", "name", "--sort", "messages", "--reverse")
    assert table(listed) == [["name"], ["job-b"], ["job-a"]]
    assert broker.list("queues", "--columns", "messages", "--sort", "name") == [{"messages": n} for n in [1, 2, 3]]
    assert "mesages" in broker.attempt("list", "queues", "--columns", "name,mesages").stderr


def test_every_kind_fills_its_columns(broker, channel):
    fill(channel, "jobs", 0)
    channel.basic_consume("jobs", print)
    channel.basic_publish("", "nowhere", b"")
    for flags in [[], ["--operator"]]:
        broker.admin("add", "policy", "cap", ".", '{"max-length": 5}', *flags)
    limits = {"topic_permissions": [{"user": "guest", "vhost": "/", "exchange": "x", "write": "", "read": ""}]}
    broker.admin("import", stdin=json.dumps(limits))
    ends = {"src-uri": "amqp://", "src-queue": "in", "dest-uri": "amqp://", "dest-queue": "out"}
    broker.admin("add", "shovel", "s", json.dumps(ends))
    broker.admin("add", "upstream", "up", '{"uri": "amqp://", "exchange": "amq.fanout"}')
    broker.admin("add", "policy", "federate", "^amq.topic$", '{"federation-upstream": "up"}', "--priority", "1")
    # Until the links run, they add connections, queues and bindings.
    until(lambda: broker.list("shovels")[0]["state"] == broker.list("federation-links")[0]["status"] == "running")
    # What nothing here has given a value.
    unset = {"policy", "client_properties.connection_name", "queue", "core", "sync.p99", "reason", "error"}
    for kind in refusal(broker.attempt("list", "nothing")).split("there are ")[1].strip().split(", "):
        # What these have depends on the time, and other tests list them.
        if kind in ["history", "stalls"]:
            continue
        heading = broker.admin("list", kind).splitlines()[0].split()
        for found in broker.list(kind)[:1]:
            assert [name for name in heading if name.split(".")[0] not in found and name not in unset] == [], kind
        if kind not in ["users", "vhosts", "user-limits", "reactors", "stalls"]:
            assert len(broker.list(kind, "--vhost", "/")) == len(broker.list(kind)), kind
        assert broker.list(kind) or kind.endswith("limits")


def test_lists_show_who_is_behind_now_and_earlier(broker, channel):
    fill(channel, "jobs", 1)
    channel.basic_consume("jobs", print)

    def last_row(*arguments):
        heading, *rows = table(broker.admin("list", *arguments))
        return dict(zip(heading, rows[-1], strict=False)) if rows else {}

    assert float(last_row("queues")["latency.behind"]) > 0
    assert float(last_row("consumers")["latency.oldest_unacked_age"]) > 0
    row = until(lambda: (last := last_row("history")).get("worst_queue.name") == "jobs" and last)
    assert last_row("history", "--since", row["utc"], "--until", "0s", "--vhost", "/")["worst_queue.name"] == "jobs"
    assert broker.list("history", "--until", "1h") == []
    assert "14:03" in refusal(broker.attempt("list", "history", "--since", "noon"))
    assert "history" in refusal(broker.attempt("list", "queues", "--since", "5m"))


def test_names_reach_the_api_whole_and_the_terminal_harmless(broker, channel):
    name = "a/../b?c#d %41\t\x1b[2J\x9b\u202e兔"
    fill(channel, name, 2)
    listed = broker.admin("list", "queues").splitlines()
    assert len(listed) == 2 and listed[1].isprintable() and r"\u001b[2J" in listed[1]
    assert broker.admin("list", "queues", "--json").replace("\n", "").isprintable()
    broker.admin("purge", name)
    assert [(queue["name"], queue["messages"]) for queue in broker.list("queues")] == [(name, 0)]
    broker.admin("remove", "queue", name)
    assert refusal(broker.attempt("purge", name))[:-1].isprintable()


def test_life_of_a_user(broker):
    broker.admin("add", "vhost", "shop", "--description", "The shop")
    broker.admin("add", "user", "alice", "--tags", "management, monitoring", stdin="first \r\n")
    broker.admin("add", "permission", "alice", "--vhost", "shop", "--configure", "^alice-")
    with broker.connect("alice", "first ", "shop") as connection:
        connection.channel().queue_declare("alice-jobs")
        with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="403"):
            connection.channel().queue_declare("jobs")

    broker.admin("add", "user", "alice", env={"LEVERET_NEW_PASSWORD": "second"})
    assert ["alice", "management,", "monitoring"] in table(broker.admin("list", "users"))
    assert "refused for user 'alice'" in refusal(broker.attempt("list", "users", "--user", "alice", stdin="second\n"))
    broker.admin("add", "user", "alice", "--keep-password", "--tags", "administrator")
    broker.admin("add", "user", "bob", "--user", "alice", stdin="second\nbob's\n")
    broker.admin("remove", "user", "bob", env={"LEVERET_USER": "alice", "LEVERET_PASSWORD": "second"})
    broker.admin("status", "--url", f"alice:s%65cond@127.0.0.1:{broker.ports['http']}/")

    broker.admin("add", "user", "alice", "--no-password")
    with pytest.raises(pika.exceptions.ProbableAuthenticationError):
        broker.connect("alice", "", "shop")
    for removal in [["permission", "alice", "-p", "shop"], ["user", "alice"], ["vhost", "shop"]]:
        broker.admin("remove", *removal)
    assert [[found["name"] for found in broker.list(kind)] for kind in ["users", "vhosts"]] == [["guest"], ["/"]]


def test_password_is_asked_for_twice_at_a_terminal(broker):
    keyboard, terminal = pty.openpty()
    # A new session takes the first terminal that it opens as its own.
    command = ["sh", "-c", 'exec "$@" <>"$0"', os.ttyname(terminal), os.environ["LEVERET_BIN"], "add", "user", "alice"]
    env = environment({"LEVERET_URL": f"127.0.0.1:{broker.ports['http']}"})
    with subprocess.Popen(command, env=env, start_new_session=True) as process:
        for question in [b"New password for alice: ", b"The same again: "]:
            screen = b""
            while question not in screen:
                screen += os.read(keyboard, 100)
            os.write(keyboard, b"sesame\n")
        assert process.wait(PATIENCE) == 0
    os.close(keyboard)
    os.close(terminal)
    broker.admin("add", "permission", "alice")
    broker.connect("alice", "sesame").close()


def test_policy_takes_effect_until_removed(broker, channel):
    broker.admin("add", "policy", "cap", "^jobs$", '{"max-length": 2}', "--apply-to", "queues", "--priority", "3")
    fill(channel, "jobs", 5)
    assert table(broker.admin("list", "queues", "--columns", "messages,policy"))[1] == ["2", "cap"]
    broker.admin("remove", "policy", "cap")
    assert broker.list("policies") == []
    result = broker.attempt("add", "policy", "mirror", ".", '{"ha-mode": "all"}')
    assert result.returncode == 0 and "ha-mode" in result.stderr


def test_export_then_import(broker, channel, tmp_path):
    fill(channel, "jobs", 0)
    broker.admin("export", tmp_path / "all.json")
    assert (tmp_path / "all.json").stat().st_mode & 0o077 == 0
    broker.admin("add", "vhost", "copy")
    broker.admin("import", "--vhost", "copy", stdin=broker.admin("export", "--vhost", "/"))
    broker.admin("remove", "queue", "jobs")
    broker.admin("import", tmp_path / "all.json")
    assert sorted(queue["vhost"] for queue in broker.list("queues")) == ["/", "copy"]


def test_explain(broker, channel):
    fill(channel, "orders", 0)
    channel.queue_bind("orders", "amq.topic", "*.order")
    channel.queue_bind("orders", "amq.headers", arguments={"size": 3, "kind": "a=b"})
    assert broker.admin("explain", "amq.topic", "eu.order").startswith("Routed to: orders\n")
    missed = broker.admin("explain", "amq.topic", "eu.odrer")
    assert missed.startswith("Not routed: ") and ["false", "amq.topic", "*.order", "{}", "queue", "orders"] in table(
        missed
    )
    for size, routed in [("size:=3", True), ("size=3", False)]:
        answer = broker.admin("explain", "amq.headers", "-H", size, "-H", "kind=a=b", "--json")
        assert json.loads(answer)["routed"] is routed


def test_mistakes_are_one_line_with_the_cause(broker):
    for arguments, cause in [
        (["list", "queues", "--vhost", "absent"], "absent"),
        (["list", "users", "--vhost", "/"], "--vhost"),
        (["remove", "user", "nobody"], "nobody"),
        (["remove", "hare", "x"], "the kinds are"),
        (["add", "user", "alice"], "LEVERET_NEW_PASSWORD"),
        (["add", "user", "alice", "--keep-password"], "no user 'alice'"),
        (["add", "permission", "guest", "--read", "("], "regular expression"),
        (["add", "policy", "p", ".", "max-length=1"], "JSON object"),
        (["add", "policy", "p", ".", '{"max-lenght": 1}'], "max-lenght"),
        (["explain", "amq.headers", "-H", "size"], "NAME=TEXT"),
        (["import", "absent.json"], "absent.json"),
        (["status", "--user", "alice"], "LEVERET_PASSWORD"),
        (["status", "--url", f"amqp://127.0.0.1:{broker.ports['amqp']}"], "HTTP API"),
        (["status", "--url", f"127.0.0.1:{broker.ports['amqp']}"], "HTTP API"),
    ]:
        assert cause in refusal(broker.attempt(*arguments)), arguments


def test_absent_broker_is_named_without_the_password():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        line = refusal(leveret("status", "--url", f"http://alice:sesame@{address}"))
    assert address in line and "refused" in line and "sesame" not in line


def test_a_flag_takes_its_value_after_an_equals_sign(broker):
    broker.admin("add", "vhost", "a", "--description=x=y")
    broker.admin("add", "vhost", "b", "--description", "--url=text")
    broker.admin("add", "vhost", "--description=", "--", "--url=c")
    listed = {it["name"]: it["description"] for it in broker.list("vhosts", "--columns=name,description")}
    assert listed == {"/": "Default virtual host", "a": "x=y", "b": "--url=text", "--url=c": ""}
    assert "--no-password=false" in broker.attempt("add", "user", "--no-password=false").stderr
