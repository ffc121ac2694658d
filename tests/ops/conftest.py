"""Leveret as its operator meets it: the config file, TLS, signals, logs and the admin commands."""

from contextlib import ExitStack

import pytest

pytest.register_assert_rewrite("running", "pairs", "audit_trail")

import wire  # noqa: E402
from authority import Authority  # noqa: E402
from pairs import sites  # noqa: E402
from running import PATIENCE, Broker  # noqa: E402

# Its own limit is too near the time that a few syncs can take beside other suites.
wire.PATIENCE = PATIENCE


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


@pytest.fixture
def start_site(tmp_path):
    """Starts one of several brokers, by a name for its folder, its config and its variables."""
    with sites(tmp_path) as start:
        yield start


@pytest.fixture
def here(start_site):
    return start_site("here")


@pytest.fixture
def there(start_site):
    return start_site("there")
