"""What Leveret's HTTP API promises beyond the conformance suite, whose client and fixtures these tests borrow."""

import pytest

pytest.register_assert_rewrite("mgmt", "scraping")
pytest_plugins = ["mgmt_fixtures"]
