"""The end of a token on an open connection, and what a new one changes."""

import os
import time

import pytest

from tokens import EVERYTHING, refused, update_secret
from wall_clock import WallClock
from wire import ConnectionClosed


def test_an_idle_connection_ends_with_its_token_and_gives_its_messages_back(broker, issuer):
    owner = broker.log_in("guest", "guest")
    queue = owner.queue()
    owner.put(queue, "held")
    end = time.time() + 3.5
    ch = broker.log_in(issuer.token(*EVERYTHING, exp=end))
    ch.consume(queue)
    ch.delivery()
    with pytest.raises(ConnectionClosed, match="320.*the token has expired"):
        ch.connection.wait_for_close()
    assert time.time() > end - 0.05
    assert owner.take(queue).text == "held" and owner.consumers(queue) == 0


def test_a_new_token_may_end_sooner(broker, issuer):
    ch = broker.log_in(issuer.token(*EVERYTHING))
    update_secret(ch, issuer.token(*EVERYTHING, exp=time.time() + 2))
    with refused(320):
        ch.connection.wait_for_close()


def test_update_secret_refuses_what_a_login_would(broker, issuer):
    changes = {"exp": time.time() - 1}, {"exp": None}, {"nbf": time.time() + 600}, {"iss": "other"}
    secrets = [issuer.token(*EVERYTHING, **change) for change in changes]
    for secret in *secrets, issuer.token("read:elsewhere/*"), "guest", "":
        ch = broker.log_in(issuer.token(*EVERYTHING))
        with refused(530):
            update_secret(ch, secret)


def test_a_narrower_token_cancels_just_the_consumers_that_it_forbids(broker, issuer):
    owner, ch = broker.log_in("guest", "guest"), broker.log_in(issuer.token(*EVERYTHING))
    kept, lost, other = owner.queue(), owner.queue(), ch.connection.channel(7)
    ch.consume(kept)
    tags = {it: [it.consume(lost) for _ in range(150)] for it in (ch, other)}
    update_secret(ch, issuer.token(f"read:*/{kept}"))
    assert {it: [cancel.consumer_tag for cancel in it.pending("basic.cancel")] for it in tags} == tags
    owner.put(lost, "secret")
    owner.put(kept, "public")
    assert ch.delivery().text == "public"
    assert (owner.depth(lost), owner.consumers(lost)) == (1, 0)


def test_a_consumer_of_a_sharded_exchange_is_judged_by_the_name_that_it_gave(broker, issuer):
    owner, ch = broker.log_in("guest", "guest"), broker.log_in(issuer.token(*EVERYTHING))
    exchange = owner.exchange("x-modulus-hash", name="sharded-for-a-token")
    policy = {"pattern": f"^{exchange}$", "apply-to": "exchanges", "definition": {"shards-per-node": 1}}
    assert broker.http("PUT", f"policies/%2F/{exchange}", policy).ok
    tag = ch.consume(exchange)
    update_secret(ch, issuer.token(f"read:*/{exchange}"))
    assert not ch.pending("basic.cancel")
    update_secret(ch, issuer.token("read:*/other"))
    assert [cancel.consumer_tag for cancel in ch.pending("basic.cancel")] == [tag]


@pytest.mark.parametrize("narrower", ["write:*/amq.direct/*", "write:*/amq.topic/us.*"])
def test_a_narrower_token_holds_for_the_very_next_publish(broker, issuer, narrower):
    ch = broker.log_in(issuer.token("write:*/*/*"))
    assert ch.publish("amq.topic", "eu.order")
    ch.connection.control.send("connection.update-secret", new_secret=issuer.token(narrower), reason="")
    with refused():
        ch.publish("amq.topic", "eu.order")


def test_renewals_under_traffic_lose_nothing(broker, issuer):
    """On two reactors the queue is on the other one."""
    tokens = [issuer.token(*EVERYTHING), issuer.token(*EVERYTHING, "tag:management")]
    ch = broker.log_in(tokens[0])
    queue = ch.queue()
    ch.consume(queue, no_ack=True)
    for number in range(100):
        ch.put(queue, str(number), wait=False)
        ch.connection.control.send("connection.update-secret", new_secret=tokens[number // 2 % 2], reason="")
    assert [int(message.text) for message in ch.deliveries(100)] == list(range(100))
    assert len(ch.connection.control.pending("connection.update-secret-ok")) == 100


def test_a_token_ends_by_the_wall_clock_even_if_that_jumps(start, own_issuer, tmp_path):
    clock = WallClock(tmp_path)
    broker = clock.start(start)
    short, long = (broker.log_in(own_issuer.token(*EVERYTHING, exp=time.time() + hours * 3600)) for hours in (1, 3))
    clock.set(2)
    with refused(320):
        short.connection.wait_for_close()
    long.sync()


def test_a_connection_takes_its_token_to_another_reactor(start, own_issuer, monkeypatch):
    core = min(os.sched_getaffinity(0))
    monkeypatch.setenv("LEVERET_CORES", f"{core},{core}")
    broker, token = start(env={"LEVERET_PLACEMENT": ""}), own_issuer.token(*EVERYTHING)
    queue, ch = broker.log_in(token).queue(), broker.log_in(token)
    while not any(it["reactor_moves"] for it in broker.http("GET", "connections").json()):
        ch.put(queue, *"m" * 50, wait=False)
        update_secret(ch, token)
        time.sleep(0.05)
    update_secret(ch, own_issuer.token(*EVERYTHING, exp=time.time() + 2))
    with refused(320):
        ch.connection.wait_for_close()
