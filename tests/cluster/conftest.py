"""Clusters of real processes, which the tests start, stop, wipe and cut apart."""

from contextlib import ExitStack

import pytest

pytest.register_assert_rewrite("messages", "processes", "publishers", "queues", "running")

from processes import Cluster  # noqa: E402
from queues import unique  # noqa: E402


@pytest.fixture
def make_cluster(tmp_path_factory):
    """Makes a cluster that is the test's own, with the arguments of Cluster. No node runs yet."""
    with ExitStack() as stack:
        yield lambda *names, **options: stack.enter_context(Cluster(tmp_path_factory.mktemp("c"), *names, **options))


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("shared"), proxied=True) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """Nodes a, b and c, all ready, with their links behind proxies.

    Tests share it, so give your queues and users names of their own, and leave its members as they are. The next test
    heals what this one has cut, paused or stopped.
    """
    shared_cluster.heal()
    yield shared_cluster
    shared_cluster.end_test()


@pytest.fixture
def vhost(cluster):
    """The name of a vhost of the shared cluster, which is deleted after the test."""
    name = unique("vhost")
    cluster["a"].api("PUT", f"vhosts/{name}", {})
    yield name
    cluster.heal()
    cluster["a"].api("DELETE", f"vhosts/{name}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        for node in (node for cluster in Cluster.in_use for node in cluster):
            report.sections.append((f"the end of {node.log_path}", node.log[-3000:]))
    return report
