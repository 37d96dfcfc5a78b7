"""Runs vllm_checks.py against each version of vLLM, in a process of its own because an engine patches torch."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from vllm_parts import VARIABLES, declare_plugins

# scripts/setup puts it beside this environment.
NEWEST = Path(sys.prefix).parent / "vllm-newest"


@pytest.mark.parametrize("build", ["cpu", "newest"])
def test_the_plugins_in_an_engine(tmp_path, build):
    path = [declare_plugins(tmp_path / "plugins"), os.environ.get("PYTHONPATH", "")]
    variables = VARIABLES | {
        "PYTHONPATH": os.pathsep.join([str(NEWEST), *path] if build == "newest" else path),
        "HEADRACE_TEST_VLLM": build,
        "VLLM_CACHE_ROOT": str(tmp_path / "cache"),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_TARGET_DEVICE": "cpu",
        # Nothing here comes from the Hub, and vLLM then treats a model's name in one more way.
        "HF_HUB_OFFLINE": "1",
    }
    command = [sys.executable, "-m", "pytest", "-q", "--disable-warnings", Path(__file__).with_name("vllm_checks.py")]
    assert subprocess.run(command, env=os.environ | variables, check=False).returncode == 0
