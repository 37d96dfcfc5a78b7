"""Each way to install, from the last commit and outside the checkout, is enough to put a file and get it back."""

import os
import subprocess
import venv

import pytest
from local_node import ROOT, Node

URL = ROOT.as_uri()
DATA = os.urandom(5 << 20)
ROUND_TRIP = """
import importlib.resources, pathlib, fsspec, headrace
assert "site-packages" in headrace.__file__
assert all(importlib.resources.files(headrace).joinpath(name).is_file() for name in ("py.typed", "_native.pyi"))
data = pathlib.Path("file").read_bytes()
headrace.Client().bucket("files").put("python", data)
assert headrace.Client().bucket("files").get("python") == data
with fsspec.open("headrace://files/python") as file:
    assert file.read() == data
"""


@pytest.fixture(scope="module")
def outside(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outside")
    (folder / "file").write_bytes(DATA)
    return folder


@pytest.fixture(scope="module")
def run(outside):
    """Runs commands beside a node from `cargo install`."""
    # The builds share their compiled dependencies.
    env = os.environ | {"CARGO_TARGET_DIR": str(ROOT / "target/install"), "PYTHONPATH": ""}

    def run(*command):
        subprocess.run(command, cwd=outside, env=env, check=True)

    run("cargo", "install", "--locked", "--root", outside, "--git", URL, "headrace-node", "headrace-cli")
    node = Node(outside / "data", "256MiB", outside / "bin/headrace-node")
    env |= node.variables
    try:
        run("bin/headrace", "bucket", "create", "files")
        yield run
    finally:
        node.kill()


def test_cargo_install(run, outside):
    run("bin/headrace", "put", "files/cli", "file")
    run("bin/headrace", "get", "files/cli", "-o", "copy")
    assert (outside / "copy").read_bytes() == DATA


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip_install(run, outside, source):
    venv.create(outside / source, with_pip=True)
    requirement = f"git+{URL}"
    if source == "wheel":
        run(f"{source}/bin/pip", "wheel", "--wheel-dir", "dist", ROOT)
        (requirement,) = outside.glob("dist/headrace-*-cp311-abi3-*.whl")
    run(f"{source}/bin/pip", "install", requirement, "fsspec")
    run(f"{source}/bin/python", "-c", ROUND_TRIP)
