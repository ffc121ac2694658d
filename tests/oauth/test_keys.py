"""How the issuer's keys are fetched, and what happens when it misbehaves."""

import time
from concurrent.futures import ThreadPoolExecutor

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519

from issuer import new_key
from processes import eventually
from trusting import SCOPES


def test_each_kind_of_key(start, own_issuer):
    rsa = own_issuer.keys["first"]
    keys = dict.fromkeys(["RS256", "RS384", "RS512", "PS256", "PS384", "PS512"], rsa)
    keys |= {"ES256": ec.generate_private_key(ec.SECP256R1()), "ES384": ec.generate_private_key(ec.SECP384R1())}
    keys |= {"EdDSA": ed25519.Ed25519PrivateKey.generate()}
    listed = [
        jwt.get_algorithm_by_name(name).to_jwk(key.public_key(), as_dict=True) | {"kid": name}
        for name, key in keys.items()
    ]
    unusable = [listed[0] | {"kid": "enc", "use": "enc"}, {"kty": "oct", "kid": "oct", "k": "c" * 43}, 7]
    own_issuer.answer = 200, {"keys": unusable + listed}
    broker = start()
    for name, key in keys.items():
        assert broker.admits(own_issuer.token(*SCOPES, kid=name, key=key, algorithm=name)), name
    assert not broker.admits(own_issuer.token(*SCOPES, kid="ES256", key=rsa))
    assert not broker.admits(own_issuer.token(*SCOPES, kid="enc", key=rsa))


def test_unknown_keys_are_fetched_at_a_limited_rate(start, own_issuer):
    broker, key, began = start(), own_issuer.keys["first"], time.monotonic()
    for number in range(30):
        assert not broker.admits(own_issuer.token(*SCOPES, kid=f"unknown-{number}", key=key))
    assert own_issuer.fetches <= 2 + (time.monotonic() - began) / 5


def test_a_fetch_drops_a_withdrawn_key(start, own_issuer):
    broker, old = start(), own_issuer.token(*SCOPES)
    assert broker.admits(old)
    own_issuer.keys = {"second": new_key()}
    assert broker.admits(own_issuer.token(*SCOPES, kid="second"))
    assert not broker.admits(old)


def test_a_hanging_issuer_delays_only_unknown_keys(start, own_issuer):
    broker, known = start(), own_issuer.token(*SCOPES)
    assert broker.admits(known)
    own_issuer.is_answering.clear()
    unknown = own_issuer.token(*SCOPES, kid="unknown", key=own_issuer.keys["first"])
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(broker.http, "GET", "whoami", token=unknown)
        eventually(lambda: own_issuer.fetches, 2)
        assert broker.admits(known) and broker.http("GET", "whoami").ok and broker.log_in("guest", "guest")
        assert not waiting.done()
        assert waiting.result().status_code == 401
    broker.logged("cannot fetch the keys")
    assert broker.admits(known)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((302, {"keys": []}), "status 302"),
        ((200, "a login page"), "not a JWKS"),
        ((200, {"keys": [], "padding": "p" * (1 << 20)}), "limit"),
    ],
    ids=["redirect", "no JWKS", "too large"],
)
def test_a_bad_answer_leaves_the_known_keys(start, own_issuer, answer, cause):
    broker, known = start(), own_issuer.token(*SCOPES)
    assert broker.admits(known)
    own_issuer.answer = answer
    assert not broker.admits(own_issuer.token(*SCOPES, kid="unknown", key=own_issuer.keys["first"]))
    assert cause in broker.logged("cannot fetch the keys")
    assert broker.admits(known)


def test_a_broker_starts_while_its_issuer_is_down_and_tries_again_unasked(start, own_issuer):
    own_issuer.answer = 503, {}
    broker = start()
    broker.logged("status 503")
    assert broker.log_in("guest", "guest")
    own_issuer.answer = None
    broker.logged("have been fetched again")
    assert broker.admits(own_issuer.token(*SCOPES))


def test_keys_from_an_untrusted_server_are_not_taken(start, own_issuer, issuer):
    broker = start(own_issuer.config(ca=issuer.ca_file))
    assert "certificate" in broker.logged("cannot fetch the keys")
    assert not broker.admits(own_issuer.token(*SCOPES))
