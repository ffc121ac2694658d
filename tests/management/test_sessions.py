"""Logging in from a page, and keeping other sites out."""

import json
import socket
from base64 import b64encode
from urllib.parse import urlsplit

import pytest
import requests

from mgmt import API_ROOT, has, password_hash, path

PAGE = {"X-Requested-With": "test"}


@pytest.fixture
def user(make_user):
    return make_user("management")


@pytest.fixture
def browser():
    with requests.Session() as session:
        session.trust_env = False
        yield session


def log_in(browser, user, password=None):
    body = {"username": user.name, "password": password or user.password}
    return browser.post(API_ROOT + "login", json=body, headers=PAGE)


def whoami(browser, headers=PAGE):
    return browser.get(API_ROOT + "whoami", headers=headers)


def test_the_cookie_is_hidden_from_scripts_and_counts_only_with_the_header(browser, user):
    response = log_in(browser, user)
    has(response.json(), {"name": user.name, "tags": ["management"]})
    assert {"HttpOnly", "SameSite=Strict"} <= set(response.headers["Set-Cookie"].split("; "))
    assert whoami(browser).json()["name"] == user.name
    assert whoami(browser, headers={}).status_code == 401


def test_a_page_is_refused_without_a_challenge(browser, user, make_user):
    for response in (whoami(browser), log_in(browser, user, "wrong"), log_in(browser, make_user(""))):
        assert response.status_code == 401
        assert not {"www-authenticate", "set-cookie"} & set(map(str.lower, response.headers))


def test_a_copy_of_the_cookie_is_worthless_after_logging_out(browser, user):
    log_in(browser, user)
    copy = browser.cookies.copy()
    assert browser.post(API_ROOT + "logout", headers=PAGE).status_code == 204
    assert not browser.cookies
    browser.cookies = copy
    assert whoami(browser).status_code == 401


@pytest.mark.parametrize("change", [{"password": "new", "tags": "management"}, {"tags": ""}, None])
def test_a_session_ends_with_its_password_its_tag_or_its_user(admin, browser, user, change):
    log_in(browser, user)
    assert admin.status("PUT" if change else "DELETE", path("users", user.name), change) == 204
    assert whoami(browser).status_code == 401


@pytest.mark.parametrize(
    "headers", [{"Origin": "http://elsewhere.example"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}]
)
def test_another_site_cannot_use_remembered_credentials(admin, vhost, headers):
    assert admin.status("POST", vhost.path("definitions"), {"queues": [{"name": "q"}]}, headers=headers) == 403
    assert admin.get(vhost.path("queues")) == []


def test_the_own_site_can(admin, vhost):
    assert admin.status("PUT", vhost.path("queues", "q"), headers={"Origin": API_ROOT.removesuffix("/api/")}) == 201


@pytest.mark.parametrize("change", [{"password": "new", "tags": "management"}, None])
def test_an_ended_session_does_not_come_back_with_the_old_password(admin, browser, user, change):
    route, original = path("users", user.name), {"password_hash": password_hash(user.password), "tags": "management"}
    admin.put(route, original)
    log_in(browser, user)
    admin.put(route, original)
    assert whoami(browser).status_code == 200
    assert admin.status("PUT" if change else "DELETE", route, change) == 204
    admin.put(route, original)
    assert whoami(browser).status_code == 401


def test_a_deleted_administrator_cannot_finish_a_request(admin, make_user):
    user, root = make_user("administrator"), urlsplit(API_ROOT)
    route, body = path("users", user.name), json.dumps({"password": "again", "tags": "administrator"})
    login = b64encode(f"{user.name}:{user.password}".encode()).decode()
    head = f"PUT {root.path}{route} HTTP/1.1\r\nHost: {root.netloc}\r\nAuthorization: Basic {login}\r\n"
    with socket.create_connection((root.hostname, root.port), 20) as client, client.makefile("rb") as answers:
        client.sendall(f"{head}Expect: 100-continue\r\nContent-Length: {len(body)}\r\n\r\n".encode())
        assert b" 100 " in answers.readline() + answers.readline()
        admin.delete(route)
        client.sendall(body.encode())
        assert b" 401 " in answers.readline()
    assert admin.status("GET", route) == 404


@pytest.mark.parametrize(
    "host, status", [("localhost:1", 200), ("127.0.0.1", 200), ("[::1]:1", 200), ("localhost.example:1", 401)]
)
def test_a_browser_is_guest_only_under_a_loopback_name(admin, browser, user, host, status):
    for mark in ({"Origin": f"http://{host}"}, {"Sec-Fetch-Site": "same-origin"}):
        headers, guest = {"Host": host, **mark}, {"username": "guest", "password": "guest"}
        assert admin.status("GET", "whoami", headers=headers) == status
        assert browser.post(API_ROOT + "login", json=guest, headers=headers).status_code == status
        assert user.api.status("GET", "whoami", headers=headers) == 200
    assert admin.status("GET", "whoami", headers={"Host": host}) == 200
