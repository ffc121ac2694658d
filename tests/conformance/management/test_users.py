"""/api/users"""

import base64
import hashlib

import pytest

from mgmt import User, close_from_broker, connection_refused, has, names, password_hash, path, works


def test_lifecycle(admin, make_user):
    user = make_user(create=False)
    route, body = path("users", user.name), {"password": user.password, "tags": "monitoring"}
    assert admin.status("GET", route) == 404
    assert admin.status("PUT", route, body) == 201
    assert admin.status("PUT", route, body) == 204
    has(admin.get(route), {"name": user.name, "tags": ["monitoring"], "password_hash": str, "hashing_algorithm": str})
    assert user.name in names(admin.get("users"))
    assert user.password not in admin.call("GET", "users").text
    assert admin.status("DELETE", route) == 204
    assert admin.status("DELETE", route) == 404


def test_tags_go_in_as_list_or_string_and_come_out_as_list(admin, make_user):
    both = ["management", "policymaker"]
    for given, stored in [
        (both, both),
        ("management,policymaker", both),
        ("management, policymaker", both),
        ("", []),
        ([], []),
    ]:
        assert sorted(admin.get(path("users", make_user(given).name))["tags"]) == stored, given


def test_stored_hash_is_salted_sha256(admin, make_user):
    first, second = (admin.get(path("users", make_user(password="same").name)) for _ in range(2))
    assert first["hashing_algorithm"] == "rabbit_password_hashing_sha256"
    raw = base64.b64decode(first["password_hash"])
    assert raw[4:] == hashlib.sha256(raw[:4] + b"same").digest()
    assert first["password_hash"] != second["password_hash"]


@pytest.mark.parametrize("algorithm, stated", [("sha256", False), ("sha256", True), ("sha512", True)])
def test_user_created_from_a_hash_logs_in(admin, vhost, make_user, algorithm, stated):
    user = make_user(create=False)
    stored = {
        "password_hash": password_hash(user.password, algorithm),
        "hashing_algorithm": f"rabbit_password_hashing_{algorithm}",
    }
    sent = stored if stated else {"password_hash": stored["password_hash"]}
    admin.put(path("users", user.name), {**sent, "tags": "management"})
    has(admin.get(path("users", user.name)), stored)
    assert user.api.get("whoami")["name"] == user.name
    assert works(vhost.connect(vhost.grant(user)))
    with connection_refused(403):
        vhost.connect(User(user.name, stored["password_hash"]))


def test_empty_hash_matches_no_password(admin, vhost, make_user):
    user = make_user(create=False)
    admin.put(path("users", user.name), {"password_hash": "", "tags": "administrator"})
    vhost.grant(user)
    for guess in (User(user.name, ""), user):
        assert guess.api.status("GET", "whoami") == 401
        with connection_refused(403):
            vhost.connect(guess)


def test_password_change_keeps_permissions_and_open_connections(admin, vhost, make_user):
    user = vhost.grant(make_user())
    before = vhost.connect(user)
    admin.put(path("users", user.name), {"password": "rotated", "tags": ""})
    with connection_refused(403):
        vhost.connect(user)
    assert works(vhost.connect(User(user.name, "rotated")))
    assert works(before)


def test_invalid_user_is_400(admin, make_user):
    route = path("users", make_user(create=False).name)
    assert admin.status("PUT", route, {"password": "x"}) == 400
    assert admin.status("PUT", route, {"password": "x", "password_hash": password_hash("y"), "tags": ""}) == 400
    assert admin.status("GET", route) == 404


def test_deleting_a_user_closes_its_connections_and_drops_its_permissions(admin, vhost, make_user):
    user = vhost.grant(make_user())
    doomed, bystander = vhost.connect(user), vhost.connect()
    assert works(doomed)
    admin.delete(path("users", user.name))
    assert close_from_broker(doomed).reply_code == 320
    assert works(bystander)
    make_user(name=user.name)
    assert admin.get(path("users", user.name, "permissions")) == []


def test_bulk_delete(admin, make_user):
    first, second, kept = (make_user().name for _ in range(3))
    assert admin.status("POST", "users/bulk-delete", {"users": [first, second]}) == 204
    assert {first, second, kept} & set(names(admin.get("users"))) == {kept}
