"""Tokens and certificates, as people save and name them."""

import pickle

import fsspec
import pytest
from local_node import TOKEN, make_certificate, running_node

import headrace


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    """The folder of a node's `cert.pem`, and the other settings of its clients."""
    folder = tmp_path_factory.mktemp("secured")
    cert, key = make_certificate(folder, "IP:127.0.0.1")
    with running_node("64MiB", "--tls-cert", cert, "--tls-key", key, "--tls-ca", cert) as node:
        yield folder, node.options


def test_a_byte_order_mark_is_no_part_of_a_token(node, monkeypatch):
    node.client(token=f"\ufeff{TOKEN}\r\n").list_buckets()
    monkeypatch.setenv("HEADRACE_TOKEN", f"\ufeff{TOKEN}")
    node.client(token=None).list_buckets()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_may_have_a_byte_order_mark(node, tmp_path, monkeypatch, encoding):
    saved = tmp_path / "headrace" / f"localhost-{node.options['endpoint'].split(':')[1]}.token"
    saved.parent.mkdir()
    saved.write_text(f"{TOKEN}\r\n", encoding)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    node.client(token=None).list_buckets()

    cert, key = make_certificate(tmp_path, "IP:127.0.0.1")
    for file in (cert, key):
        file.write_text(file.read_text(), encoding)
    with running_node("64MiB", "--tls-cert", cert, "--tls-key", key, "--tls-ca", cert) as marked:
        marked.client(tls_ca=cert).list_buckets()


def test_joined_certificates_may_each_have_a_byte_order_mark(secured, tmp_path):
    folder, options = secured
    other, _ = make_certificate(tmp_path, "DNS:other.test")
    joined = tmp_path / "joined.pem"
    joined.write_bytes(b"".join(file.read_text().encode("utf-8-sig") for file in (other, folder / "cert.pem")))
    headrace.Client(**options, tls_ca=joined).list_buckets()


def test_a_relative_ca_path_outlasts_a_change_of_folder(secured, tmp_path, monkeypatch):
    folder, options = secured
    monkeypatch.chdir(folder)
    client = headrace.Client(**options, tls_ca="cert.pem")
    fs = fsspec.filesystem("headrace", **options, tls_ca="cert.pem", skip_instance_cache=True)
    # A file of the same name, which must not be trusted in its place.
    make_certificate(tmp_path, "DNS:other.test")
    monkeypatch.chdir(tmp_path)
    for each in (client, pickle.loads(pickle.dumps(client)), pickle.loads(pickle.dumps(fs)).client):
        each.list_buckets()


def test_only_a_token_that_was_passed_travels_in_a_pickle(node, monkeypatch):
    options = {name: value for name, value in node.options.items() if name != "token"}
    monkeypatch.setenv("HEADRACE_TOKEN", TOKEN)
    inherited = pickle.dumps(pickle.loads(pickle.dumps(headrace.Client(**options))))
    assert TOKEN.encode() not in inherited
    pickle.loads(inherited).list_buckets()
    passed = pickle.dumps(headrace.Client(**options, token=TOKEN))
    monkeypatch.delenv("HEADRACE_TOKEN")
    pickle.loads(passed).list_buckets()
