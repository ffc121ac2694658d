"""Which tokens are let in, and where."""

import base64
import hmac
import json
import time
import tomllib

import jwt
import pytest
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from issuer import new_key
from running import refused_start
from tokens import refused, update_secret
from trusting import SCOPES
from wire import eventually


def encode(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def test_issuer_times_and_name_are_enforced(broker, issuer):
    now = time.time()
    good = [{}, {"nbf": now - 1.5}, {"exp": now + 600.5}, {"exp": 1e30}, {"sub": None, "client_id": "app"}]
    bad = [{"iss": None}, {"iss": issuer.url + "/"}, {"nbf": now + 600}, {"nbf": "0"}, {"exp": None}]
    bad += [{"exp": now - 0.5}, {"exp": -1}, {"exp": str(int(now) + 600)}, {"aud": []}]
    bad += [{"sub": None}, {"sub": ""}, {"sub": "a" * 256}]
    assert [claims for claims in good + bad if broker.admits(issuer.token(*SCOPES, **claims))] == good


def test_the_public_key_is_no_hmac_secret(broker, issuer):
    claims = issuer.token(*SCOPES).split(".")[1]
    signed = encode(json.dumps({"alg": "HS256", "kid": "first"}).encode()) + "." + claims
    for encoding in Encoding.PEM, Encoding.DER:
        secret = issuer.keys["first"].public_key().public_bytes(encoding, PublicFormat.SubjectPublicKeyInfo)
        assert not broker.admits(f"{signed}.{encode(hmac.digest(secret, signed.encode(), 'sha256'))}")


def test_the_header_chooses_neither_the_key_nor_its_algorithm(broker, issuer):
    claims = jwt.decode(issuer.token(*SCOPES), options={"verify_signature": False})
    key, stranger = issuer.keys["first"], new_key()
    embedded = {"jwk": jwt.algorithms.RSAAlgorithm.to_jwk(stranger.public_key(), as_dict=True)}
    assert broker.admits(jwt.encode(claims, key, "RS256"))
    assert not broker.admits(jwt.encode(claims, stranger, "RS256", embedded))
    assert not broker.admits(jwt.encode(claims, key, "PS256", {"kid": "first"}))
    assert not broker.admits(jwt.encode(claims, key, "RS256", {"kid": "first", "crit": ["x"], "x": 1}))


def test_a_long_token_logs_in_and_renews_whatever_the_frame_size(broker, issuer):
    long, too_long = (issuer.token(*SCOPES, groups="g" * size) for size in (23_000, 25_000))
    ch = broker.log_in(long, frame_max=4096)
    update_secret(ch, long)
    assert ch.publish("amq.direct", "k")
    assert broker.http("POST", "login", {"username": "", "password": long}).ok
    assert broker.http("GET", "whoami", token=long).ok
    assert broker.http("GET", "whoami", token=too_long).status_code == 401
    with refused(501):
        broker.log_in(too_long)


def test_a_client_need_not_wait_for_the_verdict(broker, issuer):
    connection = broker.wire.socket()
    connection.greet()
    control = connection.control
    control.send("connection.start-ok", locale="en_US", mechanism="PLAIN", response=f"\0\0{issuer.token(*SCOPES)}")
    control.send("connection.tune-ok", frame_max=4096)
    control.call("connection.open", virtual_host="/")
    assert control.log == ["connection.start", "connection.tune", "connection.open-ok"]


def test_a_token_serves_as_a_password_over_http_and_ends_its_session(broker, issuer):
    who = {"name": "alice", "tags": ["management"], "is_internal_user": False}
    assert broker.http("GET", "whoami", auth=("guest", issuer.token(*SCOPES))).json() == who
    end = time.time() + 4
    login = broker.http("POST", "login", {"username": "guest", "password": issuer.token(*SCOPES, exp=end)})
    page = {"auth": None, "headers": {"X-Requested-With": "test"}, "cookies": login.cookies.get_dict()}
    assert broker.http("GET", "whoami", **page).json() == who
    eventually(lambda: broker.http("GET", "whoami", **page).status_code, 401)
    assert time.time() >= end


def test_a_password_may_look_like_a_token(broker, issuer):
    assert broker.http("PUT", "users/dotty", {"password": "eyJa.b.c", "tags": "management"}).ok
    assert broker.http("PUT", "permissions/%2F/dotty", {"configure": "", "write": "", "read": ""}).ok
    assert broker.http("GET", "whoami", auth=("dotty", "eyJa.b.c")).json()["is_internal_user"]
    update_secret(broker.log_in("eyJa.b.c", "dotty"), "anything")


def test_no_token_reaches_the_log_or_an_error(start, own_issuer):
    broker = start()
    good, expired = own_issuer.token(*SCOPES), own_issuer.token(*SCOPES, exp=1)
    assert broker.admits(good) and not broker.admits(expired)
    said = broker.http("GET", "whoami", token=expired).text + broker.http("GET", "whoami", auth=(good, "x")).text
    for attempt in lambda: update_secret(broker.log_in(good), expired), lambda: broker.log_in("x", user=good):
        with pytest.raises(Exception, match="403|530") as caught:
            attempt()
        said += str(caught.value)
    said += broker.http("GET", "connections").text
    broker.stop()
    said += "".join(broker.log.queue)
    assert "the token has expired" in said
    assert [part for token in (good, expired) for part in token.split(".") if part[:30] in said] == []


def test_without_the_table_no_token_is_taken(start, own_issuer):
    assert not start("").admits(own_issuer.token(*SCOPES))


def test_the_settings_may_come_from_the_environment(start, own_issuer):
    table = tomllib.loads(own_issuer.config())["oauth"]
    broker = start("", env={f"LEVERET_OAUTH_{key.upper()}": value for key, value in table.items()})
    token = own_issuer.token("tag:administrator")
    assert "guest" in broker.admin("list", "users", env={"LEVERET_USER": "any", "LEVERET_PASSWORD": token})


def test_bad_settings_stop_the_start(tmp_path, issuer):
    address = issuer.url.removeprefix("https://")
    for change, cause in [
        ({"issuer": None}, "`issuer`"),
        ({"issuer": ""}, "issuer may not be empty"),
        ({"audience": ""}, "audience may not be empty"),
        ({"jwks_url": f"http://{address}/keys"}, "https://"),
        ({"jwks_url": f"https://user:secret@{address}/keys"}, "without a user"),
        ({"ca": "missing.pem"}, "missing.pem"),
    ]:
        assert cause in refused_start(tmp_path, issuer.config(**change))
