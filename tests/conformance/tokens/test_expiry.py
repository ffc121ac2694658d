"""Tokens that run out on an open connection, and connection.update-secret."""

import time

import pytest

from issuer import new_key
from tokens import EVERYTHING, refused, update_secret
from wire import ConnectionClosed


def test_expiry_ends_access_unless_the_token_was_renewed(realm, issuer):
    queue = realm.log_in(issuer.token(*EVERYTHING)).queue(durable=True)  # the first login may wait for the keys
    end = int(time.time()) + 4
    lapsing, renewed = (realm.log_in(issuer.token(*EVERYTHING, exp=end)) for _ in range(2))
    lapsing.queue(durable=True)
    renewed.consume(queue)
    update_secret(renewed, issuer.token(*EVERYTHING))
    time.sleep(max(0, end + 1 - time.time()))  # until the first token has run out
    with refused(320, 403, 530):
        lapsing.queue(durable=True)
    renewed.put(queue, "m")
    assert renewed.delivery().text == "m"


def test_new_token_brings_its_own_scopes_to_open_channels(realm, issuer):
    ch = realm.log_in(issuer.token("write:*/amq.direct"))
    assert ch.publish("amq.direct", "k")
    update_secret(ch, issuer.token("write:*/amq.fanout"))
    assert ch.publish("amq.fanout", "k")
    with refused():
        ch.connection.channel(confirm=True).publish("amq.direct", "k")


def test_bad_new_token_closes_the_connection(realm, issuer):
    for change in {"key": new_key()}, {"aud": "other"}, {"sub": "bob"}:
        ch = realm.log_in(issuer.token(*EVERYTHING))
        with pytest.raises(ConnectionClosed) as caught:
            update_secret(ch, issuer.token(*EVERYTHING, **change))
        assert caught.value.code == 530, change
