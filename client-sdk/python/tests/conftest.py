import fsspec
import pytest
from local_node import ROOT, TRANSPORT, running_node

# The tests also run on the source tree, which has no entry points.
fsspec.register_implementation("headrace", "headrace.fsspec.HeadraceFileSystem", clobber=True)


@pytest.fixture(scope="session")
def node():
    with running_node("512MiB" if TRANSPORT == "rdma" else "2GiB") as node:
        yield node


@pytest.fixture
def doomed_node():
    with running_node("256MiB") as node:
        yield node


@pytest.fixture
def small_node():
    with running_node("64MiB") as node:
        yield node


@pytest.fixture
def client(node):
    with node.client() as client:
        yield client


@pytest.fixture
def bucket(node, client):
    name = node.new_bucket()
    yield client.bucket(name)
    node.client().remove_bucket(name)


@pytest.fixture
def examples():
    return ROOT / "client-sdk/python/examples"
