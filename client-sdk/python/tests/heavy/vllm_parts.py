"""What it takes to run vLLM on the CPU from the source tree, for the tests and the benchmark."""

import importlib.metadata
import json
import tomllib
from pathlib import Path

from huggingface_hub import snapshot_download

ROOT = Path(__file__).parents[4]
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# No reports to anyone, and no sockets but on loopback.
VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "LMCACHE_TRACK_USAGE": "false",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
ENGINE = {"enforce_eager": True, "kv_cache_memory_bytes": 256 << 20, "gpu_memory_utilization": 0.1}


def download(name):
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def upload(bucket, prefix, folder):
    for path in Path(folder).rglob("*"):
        if path.is_file():
            bucket.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
    return f"headrace://{bucket.name}/{prefix}"


def declare_package(folder, name, version):
    info = Path(folder, f"{name}-{version}.dist-info")
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    return info


def declare_plugins(folder):
    """The source tree has no entry points. With `folder` on its path, Python finds those of pyproject.toml."""
    group = "vllm.general_plugins"
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"][group]
    info = declare_package(folder, "headrace", "0")
    (info / "entry_points.txt").write_text(f"[{group}]\n" + "".join(f"{name} = {to}\n" for name, to in points.items()))
    return str(folder)


def declare_vllm(folder):
    """The `vllm` command asks for the version of a package of that name."""
    declare_package(folder, "vllm", importlib.metadata.version("vllm-cpu") + "+cpu")


def serve_arguments(model, port, options):
    arguments = ["serve", model, "--host", "127.0.0.1", "--port", port, "--enable-prompt-tokens-details"]
    for name, value in (ENGINE | options).items():
        flag = f"--{name.replace('_', '-')}"
        arguments += [flag] if value is True else [flag, json.dumps(value) if isinstance(value, dict) else value]
    return arguments


def connector(role="kv_both", **settings):
    return {"kv_connector": "HeadraceConnector", "kv_role": role, "kv_connector_extra_config": settings}
