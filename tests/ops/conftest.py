"""Leveret as its operator meets it: the config file, TLS, signals, logs and the admin commands."""

from contextlib import ExitStack

import pytest

pytest.register_assert_rewrite("running")

from authority import Authority  # noqa: E402
from running import Broker  # noqa: E402


@pytest.fixture
def start(tmp_path):
    """Starts a broker with this config. All that one test starts have the same data directory."""
    with ExitStack() as stack:
        yield lambda config="", **options: stack.enter_context(Broker(tmp_path, config, **options))


@pytest.fixture
def broker(start):
    return start()


@pytest.fixture
def authority(tmp_path):
    """Has signed server.pem, beside the config file."""
    authority = Authority(tmp_path, "ca")
    authority.issue("server", "/CN=localhost")
    return authority
