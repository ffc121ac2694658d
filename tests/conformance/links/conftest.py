import pytest

pytest.register_assert_rewrite("codec", "wire", "harness", "mgmt", "sites", "events")

# It comes first, since the others read the brokers' addresses when they are imported.
import brokers  # noqa: E402, F401
from events import events  # noqa: E402, F401
from sites import far, make_site, near  # noqa: E402, F401
