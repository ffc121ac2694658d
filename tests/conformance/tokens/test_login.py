"""Which tokens are let in, as an AMQP password and as a bearer token."""

import time

import pytest

from issuer import AUDIENCE, new_key
from mgmt import eventually, path
from tokens import EVERYTHING, http, refused

SCOPES = (*EVERYTHING, "tag:management")


@pytest.fixture
def admits(realm):
    """Whether a token is let in. AMQP and the HTTP API must agree."""

    def admits(token):
        status = http("GET", "whoami", token=token).status_code
        if status == 200:
            return bool(realm.log_in(token))
        assert status == 401
        with refused():
            realm.log_in(token)
        return False

    return admits


def test_the_user_is_the_subject_whatever_name_is_given(realm, issuer):
    for name in "", "guest":
        ch = realm.log_in(issuer.token(*EVERYTHING, sub="bob"), name)
        queue = ch.queue(durable=True)
        ch.put(queue, "m", user_id="bob")
        assert ch.get(queue).properties["user_id"] == "bob"
        with refused(406):
            ch.put(queue, "m", user_id="guest")
    assert http("GET", path("users", "bob")).status_code == 404


def test_audience(admits, issuer):
    audiences = AUDIENCE, ["other", AUDIENCE], "other", AUDIENCE + "2", None
    assert [admits(issuer.token(*SCOPES, aud=aud)) for aud in audiences] == [True, True, False, False, False]


def test_expired_token(admits, issuer):
    assert [admits(issuer.token(*SCOPES, exp=int(time.time()) + left)) for left in (600, -600)] == [True, False]


def test_wrong_key_or_changed_claims(admits, issuer):
    good, other = issuer.token(*SCOPES).split("."), issuer.token(*SCOPES, sub="bob").split(".")
    assert admits(".".join(good))
    assert not admits(".".join([good[0], other[1], good[2]]))
    assert not admits(issuer.token(*SCOPES, key=new_key()))
    assert not admits(issuer.token(*SCOPES, key=new_key(), kid="unknown"))


def test_unsigned_or_malformed_token(admits, issuer):
    good = issuer.token(*SCOPES)
    for token in issuer.token(*SCOPES, algorithm="none"), good.rpartition(".")[0] + ".", "a.b.c":
        assert not admits(token)
    assert admits(good)


def test_a_new_key_is_fetched(admits, issuer):
    assert admits(issuer.token(*SCOPES))
    issuer.keys["second"] = new_key()
    token = issuer.token(*SCOPES, kid="second")
    eventually(lambda: http("GET", "whoami", token=token).ok)  # a broker may space its fetches out
    assert admits(token) and admits(issuer.token(*SCOPES))


def test_passwords_still_work_and_keep_their_own_permissions(realm, issuer):
    realm.channel().queue(name="q", durable=True)
    assert http("GET", "whoami").json()["name"] == "guest"
    with refused():
        realm.log_in("wrong", "guest")
    namesake = realm.log_in(issuer.token("read:*/*", sub="guest"), "guest")
    with refused():
        namesake.call("queue.delete", queue="q")
