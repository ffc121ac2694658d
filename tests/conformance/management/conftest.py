import pytest

pytest.register_assert_rewrite("mgmt")
pytest_plugins = ["mgmt_fixtures"]
