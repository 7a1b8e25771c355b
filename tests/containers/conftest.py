import pytest

pytest.register_assert_rewrite("cluster", "harness")

from cluster import Cluster  # noqa: E402


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        yield cluster
    for container in cluster.containers:
        print(container.describe())  # pytest shows it if the test has failed
