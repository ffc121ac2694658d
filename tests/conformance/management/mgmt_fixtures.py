"""Vhosts and users that a test makes and that are deleted after it."""

import pytest

from mgmt import ADMIN, Api, User, Vhost, path, unique


@pytest.fixture(scope="session")
def admin():
    return Api(*ADMIN)


def vhosts(admin):
    """Vhosts that are deleted afterwards. With create=False the test creates it."""
    made = []

    def make(name=None, create=True, **settings):
        vhost = Vhost(admin, name or unique("vhost"))
        made.append(vhost)
        if create:
            admin.put(vhost.path("vhosts"), settings)
            vhost.admit_suite()
        return vhost

    yield make
    for vhost in made:
        vhost.disconnect()
        admin.call("DELETE", vhost.path("vhosts"))


def users(admin):
    """Users that are deleted afterwards. With create=False the test creates it."""
    made = []

    def make(tags="", name=None, password=None, create=True):
        user = User(name or unique("user"), password or unique("password"))
        made.append(user)
        if create:
            admin.put(path("users", user.name), {"password": user.password, "tags": tags})
        return user

    yield make
    for user in made:
        user.api.http.close()
        admin.call("DELETE", path("users", user.name))


@pytest.fixture
def make_vhost(admin):
    yield from vhosts(admin)


@pytest.fixture
def make_user(admin):
    yield from users(admin)


# RabbitMQ samples statistics every five seconds, so tests that only read them
# set their scenes up once for the whole file and share a single wait.
@pytest.fixture(scope="module")
def make_module_vhost(admin):
    yield from vhosts(admin)


@pytest.fixture(scope="module")
def make_module_user(admin):
    yield from users(admin)


@pytest.fixture
def vhost(make_vhost):
    return make_vhost()
