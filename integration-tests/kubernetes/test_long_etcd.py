"""The chart's etcd, of its version and with its settings, under the maps of a large cluster. Go builds it."""

import base64
import json
import os
import re
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest
from test_chart import render

MIB = 1 << 20
MAP_BYTES = 486 << 10  # of 1,000 nodes with three replicas
MAP_CHANGES = 2000
# Nodes make a map at most this often.
MAP_PAUSE_S = 0.1
PROGRAM = """package main

import (
	"os"

	"go.etcd.io/etcd/server/v3/etcdmain"
)

func main() { etcdmain.Main(os.Args) }
"""


def build(version, folder):
    (folder / "main.go").write_text(PROGRAM)
    for words in ["mod", "init", "etcd"], ["get", f"go.etcd.io/etcd/server/v3/etcdmain@{version}"], ["build"]:
        subprocess.run(["go", *words], cwd=folder, check=True)
    return folder / "etcd"


def free_url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"http://127.0.0.1:{listener.getsockname()[1]}"


def put(url, value):
    body = {"key": base64.b64encode(b"/map").decode(), "value": base64.b64encode(value).decode()}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.open(f"{url}/v3/kv/put", json.dumps(body).encode(), timeout=30).close()


@pytest.fixture
def chart():
    return render()["StatefulSet", "-etcd"]["spec"]


@pytest.fixture
def etcd(chart, tmp_path):
    (container,) = chart["template"]["spec"]["containers"]
    program, url = build(container["image"].rpartition(":")[2], tmp_path), free_url()
    settings = [
        word for word in container["args"] if not re.match(r"--(name|data-dir|.*(url|cluster|cert|file))", word)
    ]
    places = [f"--listen-client-urls={url}", f"--advertise-client-urls={url}", f"--listen-peer-urls={free_url()}"]
    variables = {one["name"]: one["value"] for one in container["env"] if "value" in one}
    command = [program, f"--data-dir={tmp_path / 'data'}", *places, *settings]
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("ready to serve client requests" in line for line in process.stderr)
            subprocess.Popen(["cat"], stdin=process.stderr, stdout=subprocess.DEVNULL)
            time.sleep(1)
            yield process, url
        finally:
            process.kill()


def test_map_changes_stay_within_the_memory_request_and_a_quarter_of_the_volume(chart, etcd, tmp_path):
    process, url = etcd
    most_memory = most_disk = 0
    for _ in range(MAP_CHANGES):
        put(url, os.urandom(MAP_BYTES))
        time.sleep(MAP_PAUSE_S)
        status = Path(f"/proc/{process.pid}/status").read_text()
        most_memory = max(most_memory, int(re.search(r"RssAnon:\s+(\d+)", status)[1]) << 10)
        used = subprocess.run(["du", "-sB1", tmp_path / "data"], capture_output=True, check=False).stdout
        most_disk = max(most_disk, int(used.split()[0]))
    print(f"at most {most_memory // MIB} MiB of memory and {most_disk // MIB} MiB of the volume")
    request = chart["template"]["spec"]["containers"][0]["resources"]["requests"]["memory"]
    volume = chart["volumeClaimTemplates"][0]["spec"]["resources"]["requests"]["storage"]
    assert most_memory < int(request.removesuffix("Mi")) * MIB
    assert most_disk < int(volume.removesuffix("Mi")) * MIB / 4
