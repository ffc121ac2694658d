"""`leveret migrate`, with a second Leveret as the old broker. `perf/migrate.py` does it with RabbitMQ."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager

from pairs import QUORUM, STREAM, eventually, fill, numbered, take_all
from running import PATIENCE, environment, refusal
from wire import texts

ADMIN = "boss:sesame"


def arguments(old, *more, login="guest:guest"):
    return ["migrate", "--from", f"http://{login}@{old.http_address}", *more]


def migrate(new, old, *more, status=0, **login):
    result = new.broker.attempt(*arguments(old, "--json", *more, **login))
    assert result.returncode == status, result
    return {(row["vhost"], row["queue"]): row for row in json.loads(result.stdout)["queues"]}


@contextmanager
def in_background(new, old, *more):
    command, env = [os.environ["LEVERET_BIN"], *arguments(old, *more)], {"LEVERET_URL": new.http_address}
    with subprocess.Popen(command, env=environment(env), stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def read_stream(site, name):
    ch = site.channel()
    ch.qos(60_000)
    count = ch.depth(name)
    ch.consume(name, arguments={"x-stream-offset": "first"})
    return ch.deliveries(count)


def depth(site, queue):
    return site.call("GET", f"queues/%2F/{queue}").json().get("messages", 0)


def test_definitions_and_messages_move_as_they_are_and_are_not_routed_again(here, there):
    shop = there.vhost("shop")
    there.user("clerk", vhost="shop")
    # An administrator who may read no queue, and who will not be one here.
    there.api("PUT", "users/boss", {"password": "sesame", "tags": "administrator"})
    there.api("PUT", "users/guest", {"password": "guest", "tags": "management"})
    shop.exchange("topic", name="orders", durable=True)
    for queue, kind in ("classic", None), ("quorum", QUORUM), ("stream", STREAM):
        shop.bind(fill(shop, queue, arguments=kind), "orders", "eu.*")
    shop.bind(shop.queue(name="brief", auto_delete=True), "orders", "#")
    sent = {"user_id": "clerk", "message_id": "id", "expiration": "600000", "priority": 1, "delivery_mode": 2}
    sent["headers"] = {"CC": ["eu.copy"], "nested": {"list": [1, "a"]}}
    clerk = there.channel("shop", "clerk:sesame")
    for body in numbered(3):
        clerk.publish("orders", "eu.order", body, **sent)
    shop.bind(fill(shop, "bound later"), "orders", "#")
    there.ch.put(there.ch.queue(name="private", exclusive=True), "m")

    rows = migrate(here, there, login=ADMIN)
    moved = {queue: row["moved"] for (_, queue), row in rows.items()}
    assert moved == {"classic": 3, "quorum": 3, "stream": 3, "brief": 3, "bound later": 0, "private": 0}
    assert "exclusive" in rows["/", "private"]["result"]
    ch = here.channel("shop", "clerk:sesame")
    ch.qos(9)
    ch.consume("stream", arguments={"x-stream-offset": "first"})
    copied = ch.deliveries(3)
    for messages in [copied, *(take_all(ch, queue) for queue in ("classic", "quorum", "brief"))]:
        assert texts(messages) == numbered(3)
        for message in messages:
            message.properties["headers"].pop("x-stream-offset", None)
        assert (messages[0].exchange, messages[0].routing_key) == ("orders", "eu.order")
        assert (messages[0].headers, messages[0].properties.keys()) == (sent["headers"], sent.keys())
        assert messages[0].properties["user_id"] == "clerk"
    assert (ch.depth("bound later"), shop.depth("classic"), shop.depth("brief"), shop.depth("stream")) == (0, 0, 0, 3)
    users = [{it["name"]: it["tags"] for it in site.get("users", auth=("boss", "sesame"))} for site in (here, there)]
    assert users[0] == users[1] == {"guest": ["management"], "boss": ["administrator"], "clerk": []}


def test_a_dry_run_changes_neither_broker(here, there):
    fill(there.ch, "q", numbered(5), {"x-delivery-limit": 3})
    fill(there.ch, "a-stream", numbered(7), STREAM)
    before = [site.get("definitions") for site in (here, there)]
    printed = here.broker.admin(*arguments(there, "--dry-run"))
    assert "requeued over 3 times" in printed and printed.split()[-5:] == ["/", "q", "classic", "5", "move"]
    assert "a-stream stream 7 copy" in " ".join(printed.split())
    assert [site.get("definitions") for site in (here, there)] == before
    assert not any(message.redelivered for message in take_all(there.ch, "q"))


def test_it_is_killed_halfway_and_run_again(here, there):
    bodies = numbered(3000)
    fill(there.ch, "a-stream", bodies[:1000], STREAM)
    fill(there.ch, "queue", bodies)
    # The limit, which the import keeps, stops the first run in the middle of the queue.
    fill(here.ch, "queue")
    here.broker.admin("add", "policy", "p", "^queue$", '{"max-length": 1500, "overflow": "reject-publish"}')
    with in_background(here, there):
        eventually(lambda: depth(here, "queue") > 0)
    here.broker.admin("remove", "policy", "p")
    fill(there.ch, "a-stream", bodies[1000:], STREAM)
    eventually(lambda: there.ch.consumers("queue") == 0)

    assert migrate(here, there)["/", "a-stream"]["moved"] == 2000
    assert list(dict.fromkeys(texts(take_all(here.ch, "queue")))) == bodies
    assert migrate(here, there)["/", "a-stream"]["moved"] == 0
    assert texts(read_stream(here, "a-stream")) == bodies
    assert [user["name"] for user in here.get("users")] == ["guest"]


def test_it_fails_if_a_queue_is_short_and_pushes_out_no_message(here, there):
    for queue, limit in ("count", {"x-max-length": 5}), ("bytes", {"x-max-length-bytes": 5}):
        fill(there.ch, queue, numbered(4), limit)
        fill(here.ch, queue, "abc", limit)
    value = {"src-uri": "amqp://", "src-queue": "in", "dest-uri": "amqp://", "dest-queue": "out"}
    there.shovel(value)
    there.shovel_is("running")
    rows = migrate(here, there, status=1)
    for queue in ("count", "bytes"):
        assert [rows["/", queue][key] for key in ("found", "moved", "left", "short")] == [4, 2, 2, True]
        assert here.ch.drain(queue) == ["a", "b", "c", "0", "1"]
    assert here.get("shovels") == []
    migrate(here, there)
    assert here.ch.drain("count") == here.ch.drain("bytes") == ["2", "3"]
    here.shovel_is("running")


def test_the_shards_of_two_old_nodes_share_the_limit_of_their_shard_here(here, there):
    first, second = (fill(there.ch, f"sharding: images - {node} - 0", node * 3) for node in "ab")
    shard = fill(here.ch, "sharding: images - c - 0", arguments={"x-max-length-bytes": 5})
    rows = migrate(here, there, status=1)
    assert [rows["/", queue]["left"] for queue in (first, second)] == [0, 1]
    assert (here.ch.drain(shard), there.ch.drain(second)) == (list("aaabb"), ["b"])


def test_it_takes_no_message_that_it_would_have_to_give_back(here, there):
    # The old broker drops a message that comes back to it even once.
    fragile, bodies = QUORUM | {"x-delivery-limit": 0}, [body.zfill(4) for body in numbered(1200)]
    limits = {"count": {"x-max-length": 700}, "refusing": {"x-max-length": 700, "x-overflow": "reject-publish"}}
    for queue, limit in limits.items():
        fill(there.ch, queue, bodies, fragile)
        fill(here.ch, queue, arguments=QUORUM | limit)
    migrate(here, there, status=1)
    first = {queue: texts(take_all(here.ch, queue)) for queue in limits}
    migrate(here, there)
    for queue in limits:
        assert (first[queue], texts(take_all(here.ch, queue))) == (bodies[:700], bodies[700:])


def test_a_quorum_queue_is_not_tried_again_with_a_message_that_does_not_fit(here, there):
    fill(there.ch, "q", ["a", "too large", "b"], QUORUM | {"x-delivery-limit": 1})
    fill(here.ch, "q", arguments=QUORUM | {"x-max-length-bytes": 5})
    assert "length limit" in migrate(here, there, status=1)["/", "q"]["problem"]
    assert here.ch.drain("q") + there.ch.drain("q") == ["a", "too large", "b"]


def test_messages_that_clients_of_the_old_broker_hold_or_keep_it_from_are_short(here, there):
    holder = there.channel()
    holder.get(fill(there.ch, "held", numbered(3)))
    holder.qos(1)
    holder.consume(fill(there.ch, "single", numbered(3), {"x-single-active-consumer": True}))
    holder.consume(fill(there.ch, "exclusive", numbered(3)), exclusive=True)
    rows = migrate(here, there, status=1)
    counts = {queue: (row["moved"], row["short"]) for (_, queue), row in rows.items()}
    assert counts == {"held": (2, True), "single": (0, True), "exclusive": (0, True)}
    assert rows["/", "held"]["left"] == 1


def test_odd_names_and_repeated_ids_move(here, there):
    names = [there.ch.queue(name=name) for name in ("", "a/b?c#d%2F", "..", "żółw \x1b[2J", "x" * 255)]
    for name in names:
        there.ch.put(name, "one", "two", message_id="same")
    fill(here.ch, "ids", ["zero"], {"x-deduplication-window": 600_000}, message_id="same")
    fill(there.ch, "ids", ["one", "two"], message_id="same")
    result = here.broker.attempt(*arguments(there))
    assert result.returncode == 0 and "\x1b" not in result.stdout + result.stderr
    assert [here.ch.drain(name) for name in names] == [["one", "two"]] * len(names)
    assert here.ch.drain("ids") == ["zero", "one", "two"]


def test_it_warns_of_a_queue_that_will_expire_with_what_was_moved(here, there):
    fill(there.ch, "brief", ["m"], {"x-expires": 600_000})
    fill(there.ch, "empty", arguments={"x-expires": 600_000})
    result = here.broker.attempt(*arguments(there))
    [warning] = [line for line in result.stderr.splitlines() if "expires" in line]
    assert result.returncode == 0 and "'brief'" in warning and "600000 ms" in warning


def test_what_retention_has_dropped_here_is_not_copied_again(here, there):
    bodies = [body.zfill(4) for body in numbered(1000)]
    fill(there.ch, "s", bodies, STREAM)
    fill(here.ch, "s", arguments=STREAM | {"x-max-length-bytes": 400})
    migrate(here, there)
    eventually(lambda: here.ch.depth("s") == 100)
    assert migrate(here, there)["/", "s"]["moved"] == 0
    assert texts(read_stream(here, "s")) == bodies[-100:]


def test_it_follows_new_messages_and_new_queues_until_it_is_stopped(here, there):
    fill(there.ch, "q", ["before"])
    with in_background(here, there, "--follow") as process:
        eventually(lambda: depth(here, "q") == 1)
        there.ch.put("q", "during")
        eventually(lambda: depth(here, "q") == 2)
        fill(there.vhost("new"), "late", ["last"])
        process.send_signal(signal.SIGINT)
        table = process.communicate(timeout=PATIENCE)[0]
    assert process.returncode == 0
    assert [line.split() for line in table.splitlines()[1:]] == [
        ["/", "q", "classic", "1", "2", "0", "ok"],
        ["new", "late", "classic", "1", "1", "0", "ok"],
    ]
    assert (here.ch.drain("q"), here.channel("new").drain("late")) == (["before", "during"], ["last"])


def test_mistakes_are_named_without_the_password(here):
    for flags, cause in [
        (arguments(here, login="guest:sesame"), "refused for user 'guest'"),
        (arguments(here, login="guest:sesame/1"), "percent-encode"),
        (arguments(here, "--amqp", "amqp://guest:sesame@"), "--amqp needs a host"),
    ]:
        line = refusal(here.broker.attempt(*flags))
        assert cause in line and "sesame" not in line
    fill(here.ch, "q", ["m"])
    assert "same broker" in migrate(here, here, status=1)["/", "q"]["problem"]
    assert not here.ch.take("q").redelivered
