"""Who gets in, over HTTP and over AMQP."""

import requests

from mgmt import API_ROOT, Api, User, connection_refused, has, path, unique, works


def test_no_credentials_get_a_basic_challenge():
    with requests.Session() as anonymous:
        anonymous.trust_env = False
        for route in ("overview", "queues", "users", "definitions", "health/checks/alarms"):
            response = anonymous.get(API_ROOT + route, timeout=30)
            assert response.status_code == 401, route
            assert response.headers["WWW-Authenticate"].startswith("Basic ")


def test_wrong_password_and_unknown_user_are_401_and_change_nothing(admin, make_user, make_vhost):
    user, wanted = make_user("administrator"), make_vhost(create=False)
    for stranger in (Api(user.name, "wrong"), Api(user.name, ""), Api(unique("nobody"), user.password)):
        assert stranger.status("GET", "overview") == 401
        assert stranger.status("PUT", wanted.path("vhosts"), {}) == 401
    assert admin.status("GET", wanted.path("vhosts")) == 404


def test_wrong_password_and_unknown_user_are_403_over_amqp(vhost, make_user):
    user = vhost.grant(make_user())
    for stranger in (User(user.name, "wrong"), User(unique("nobody"), user.password)):
        with connection_refused(403):
            vhost.connect(stranger)


def test_password_with_colon_and_non_ascii(vhost, make_user):
    user = vhost.grant(make_user("management", password="pä:ss wörd/@✓"))
    has(user.api.get("whoami"), {"name": user.name, "tags": ["management"]})
    assert works(vhost.connect(user))


def test_deleted_user_is_locked_out_at_once(admin, make_user):
    user = make_user("administrator")
    assert user.api.status("GET", "whoami") == 200
    admin.delete(path("users", user.name))
    assert user.api.status("GET", "whoami") == 401
