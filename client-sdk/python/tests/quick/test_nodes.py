import asyncio
import contextlib
import socket
import subprocess
import time

import pytest
from local_node import running_node

import headrace

ITEMS = {f"key-{n}": bytes([n]) * 5000 for n in range(50)}


def wait_until(holds):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def states(client):
    return {report["address"]: report["state"] for report in client.status()}


def objects_on(report):
    return sum(usage["objects"] for usage in report["status"]["buckets"])


def free_url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"http://127.0.0.1:{listener.getsockname()[1]}"


@contextlib.contextmanager
def running_etcd(url, folder):
    flags = ["--data-dir", folder, "--listen-client-urls", url, "--advertise-client-urls", url]
    timing = ["--heartbeat-interval=50", "--election-timeout=500"]
    command = ["etcd", *flags, *timing, "--listen-peer-urls", free_url()]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()


def test_a_drive_comes_and_goes(doomed_node, tmp_path):
    client, node = doomed_node.client(), doomed_node.options["endpoint"]
    path, bucket = tmp_path / "drive", client.bucket(doomed_node.new_bucket())
    with path.open("wb") as file:
        file.truncate(256 << 20)

    def drives():
        return [drive["id"] for drive in client.status()[0]["status"]["drives"]]

    (first,) = drives()
    bucket.put_many(ITEMS)
    added = client.add_drive(node, path)
    assert drives() == [first, added]
    assert asyncio.run(doomed_node.client(headrace.AsyncClient).remove_drive(node, first)) is None
    assert drives() == [added]
    assert bucket.get_many(ITEMS) == list(ITEMS.values())
    with pytest.raises(headrace.Error, match="last drive"):
        client.remove_drive(node, added)


def test_a_node_is_named_in_several_ways(client):
    (report,) = client.status()
    for name in (report["address"], report["member"]["name"], report["member"]["id"][:8]):
        assert {"memlock", "pages"} <= {finding["check"] for finding in client.diagnose(name)}
    with pytest.raises(headrace.InvalidError, match="no node"):
        client.diagnose("nobody")
    with pytest.raises(TypeError):
        client.refill_etcd(forget=report["address"])


def test_nodes_are_drained_and_forgotten_and_etcd_is_refilled(tmp_path):
    url = free_url()
    with contextlib.ExitStack() as running:
        with running_etcd(url, tmp_path / "first"):
            nodes = [running.enter_context(running_node("256MiB", "--etcd", url)) for _ in range(3)]
            staying, drained, lost = (node.options["endpoint"] for node in nodes)
            client = nodes[0].client()
            wait_until(lambda: states(client) == dict.fromkeys([staying, drained, lost], "up"))
            bucket = client.bucket(nodes[0].new_bucket())
            bucket.put_many(ITEMS)

            client.drain_node(drained)
            assert states(client)[drained] == "drained"
            client.drain_node(lost)
            with pytest.raises(headrace.FullError):
                client.drain_node(staying)
            client.cancel_drain(drained)
            wait_until(lambda: states(client)[drained] == "up")

            nodes[2].kill()
            client.forget_node(lost)
            wait_until(lambda: states(client) == dict.fromkeys([staying, drained], "up"))

        with running_etcd(url, tmp_path / "empty"):
            wait_until(lambda: "etcd refill" in str(client.status()))
            client.refill_etcd()
            client.create_bucket("new")
            assert bucket.get_many(ITEMS) == list(ITEMS.values())


def test_replicas_are_raised_while_the_cluster_serves(tmp_path):
    url = free_url()
    with running_etcd(url, tmp_path), running_node("256MiB", "--etcd", url) as first:
        client = first.client()
        bucket = client.bucket(first.new_bucket())
        bucket.put_many(ITEMS)
        with pytest.raises(headrace.FullError, match="add a node"):
            client.set_replicas(2)
        with pytest.raises(headrace.InvalidError, match="1 to 3"):
            client.set_replicas(-1)
        with running_node("256MiB", "--etcd", url):
            wait_until(lambda: list(states(client).values()) == ["up", "up"])
            client.set_replicas(2)
            wait_until(lambda: [objects_on(report) for report in client.status()] == [len(ITEMS)] * 2)
            assert bucket.get_many(ITEMS) == list(ITEMS.values())


def test_a_discarded_writer_gives_its_room_back(doomed_node):
    client = doomed_node.client()
    file = client.bucket(doomed_node.new_bucket()).open("key", "wb")

    def used_bytes():
        return sum(usage["used_bytes"] for usage in client.status()[0]["status"]["buckets"])

    file.write(bytes(96 << 20))
    wait_until(lambda: used_bytes() > 0)
    file.discard()
    wait_until(lambda: used_bytes() == 0)
