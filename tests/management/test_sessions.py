"""Logging in from a page, and keeping other sites out."""

import pytest
import requests

from mgmt import API_ROOT, has, path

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
