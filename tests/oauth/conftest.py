"""What Leveret promises of tokens beyond the conformance suite."""

from contextlib import ExitStack

import pytest

pytest.register_assert_rewrite("wire", "tokens", "running", "processes", "trusting")

import wire  # noqa: E402
from running import PATIENCE  # noqa: E402
from trusting import Provider, TrustingBroker  # noqa: E402

# Its own limit is too near the time that a few syncs can take beside other suites.
wire.PATIENCE = PATIENCE


@pytest.fixture(scope="session")
def issuer(tmp_path_factory):
    with Provider(tmp_path_factory.mktemp("issuer")) as issuer:
        yield issuer


@pytest.fixture(scope="session")
def broker(issuer, tmp_path_factory):
    """Tests share it, so they leave its issuer's keys alone."""
    with TrustingBroker(tmp_path_factory.mktemp("broker"), issuer.config()) as broker:
        yield broker


@pytest.fixture
def own_issuer(tmp_path):
    with Provider(tmp_path) as issuer:
        yield issuer


@pytest.fixture
def start(own_issuer, tmp_path):
    """Starts a broker that is the test's own. By default it trusts `own_issuer`."""
    with ExitStack() as stack:
        yield lambda config=None, **options: stack.enter_context(
            TrustingBroker(tmp_path, own_issuer.config() if config is None else config, **options)
        )
