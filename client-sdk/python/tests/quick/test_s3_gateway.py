"""`headrace s3-gateway`, read by boto3 and rclone."""

import contextlib
import datetime
import io
import os
import random
import signal
import socket
import ssl
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path
from xml.etree import ElementTree

import botocore.exceptions
import pytest
from botocore.handlers import set_list_objects_encoding_type_url
from local_gateway import command, connect, keys_of, serving
from local_node import make_certificate, memory_mib

MIB = 1 << 20
LARGE = random.Random(1).randbytes(21 * MIB + 3)
ODD_KEYS = ["a b+c", "a%2Fb", "a/../b", "a//b", "line\nbreak", "x<y>&'\"", "é/日本"]


def refusal(call, **arguments):
    with pytest.raises(botocore.exceptions.ClientError) as raised:
        call(**arguments)
    return raised.value.response["Error"]["Code"]


@pytest.fixture(scope="module")
def gateway(node):
    with serving(node, token=node.client().create_token("gateway", {"*": "read"})) as process:
        yield process


@pytest.fixture(scope="module")
def s3(node, gateway):
    return connect(f"http://{gateway.address}", keys_of(node))


def test_objects_and_ranges(s3, bucket):
    bucket.put_many({"large": LARGE, "small": b"0123456789", "empty": b""})
    at = {"Bucket": bucket.name}
    downloaded = io.BytesIO()
    s3.download_fileobj(bucket.name, "large", downloaded)
    assert downloaded.getvalue() == LARGE
    assert s3.get_object(Key="large", **at)["Body"].read() == LARGE
    assert s3.get_object(Key="empty", **at)["Body"].read() == b""
    assert s3.head_object(Key="large", **at)["ContentLength"] == len(LARGE)
    for asked, content_range, body in [("2-4", "2-4", b"234"), ("7-", "7-9", b"789"), ("-2", "8-9", b"89")]:
        got = s3.get_object(Key="small", Range=f"bytes={asked}", **at)
        assert (got["ResponseMetadata"]["HTTPStatusCode"], got["ContentRange"]) == (206, f"bytes {content_range}/10")
        assert got["Body"].read() == body
    across = s3.get_object(Key="large", Range=f"bytes={4 * MIB - 1}-{99 * MIB}", **at)
    assert across["Body"].read() == LARGE[4 * MIB - 1 :]
    assert refusal(s3.get_object, Key="small", Range="bytes=10-", **at) == "InvalidRange"
    assert refusal(s3.get_object, Key="empty", Range="bytes=-1", **at) == "InvalidRange"
    assert refusal(s3.get_object, Key="absent", **at) == "NoSuchKey"
    assert refusal(s3.get_object, Bucket="no", Key="small") == "NoSuchBucket"


@pytest.mark.parametrize("method", ["get_object", "head_object"])
def test_conditions(s3, bucket, method):
    bucket.put("key", b"old")
    call, at = getattr(s3, method), {"Bucket": bucket.name, "Key": "key"}
    first = call(**at)
    tag, modified = first["ETag"], first["LastModified"]
    earlier = modified - datetime.timedelta(seconds=1)
    assert call(IfMatch=tag, IfUnmodifiedSince=earlier, IfModifiedSince=earlier, **at)["ETag"] == tag
    assert refusal(call, IfNoneMatch=tag, **at) == refusal(call, IfModifiedSince=modified, **at) == "304"
    assert refusal(call, IfUnmodifiedSince=earlier, **at) in ("PreconditionFailed", "412")
    bucket.put("key", b"new")
    assert refusal(call, IfMatch=tag, **at) in ("PreconditionFailed", "412")
    assert call(IfNoneMatch=tag, **at)["ETag"] != tag


@pytest.mark.parametrize("method", ["list_objects_v2", "list_objects"])
def test_odd_keys_stay_text_through_pages(s3, bucket, method):
    bucket.put_many({key: key.encode() for key in ODD_KEYS})

    def pages(**options):
        return list(s3.get_paginator(method).paginate(Bucket=bucket.name, PaginationConfig={"PageSize": 2}, **options))

    assert [entry["Key"] for page in pages() for entry in page["Contents"]] == ODD_KEYS
    folders = [entry["Prefix"] for page in pages(Delimiter="/") for entry in page.get("CommonPrefixes", [])]
    assert folders == ["a/", "é/"]
    assert [entry["Key"] for page in pages(Prefix="a/") for entry in page["Contents"]] == ["a/../b", "a//b"]
    for key in ODD_KEYS:
        assert s3.get_object(Bucket=bucket.name, Key=key)["Body"].read() == key.encode()


@pytest.mark.parametrize("method", ["list_objects_v2", "list_objects"])
def test_a_listing_that_is_not_url_encoded_escapes_control_characters(node, s3, bucket, method):
    def page(prefix):
        # boto3 would ask for URL encoding.
        plain = connect(s3.meta.endpoint_url, keys)
        operation = plain.meta.method_to_api_mapping[method]
        plain.meta.events.unregister(f"before-parameter-build.s3.{operation}", set_list_objects_encoding_type_url)
        url = plain.generate_presigned_url(method, {"Bucket": bucket.name, "Prefix": prefix})
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).read()

    keys, names = keys_of(node), ["a\tb", "a\nb", "a\r\nb", "a\rb"]
    bucket.put_many(dict.fromkeys([*names, "b\x01", "c\uffff#x1;"], b"\r\x01"))
    assert [key.text for key in ElementTree.fromstring(page("a")).findall(".//{*}Key")] == names
    assert b"<Key>b&#x1;</Key>" in page("b")
    assert b"<Key>c&#xffff;#x1;</Key>" in page("c")
    with pytest.raises(s3.exceptions.NoSuchKey):
        s3.get_object(Bucket=bucket.name, Key="missing\x01")
    assert s3.get_object(Bucket=bucket.name, Key="b\x01")["Body"].read() == b"\r\x01"


def test_writes_get_access_denied(s3, bucket):
    bucket.put("key", b"kept")
    at = {"Bucket": bucket.name, "Key": "key"}
    assert refusal(s3.put_object, Body=b"new", **at) == "AccessDenied"
    assert refusal(s3.delete_object, **at) == refusal(s3.create_multipart_upload, **at) == "AccessDenied"
    assert refusal(s3.delete_bucket, Bucket=bucket.name) == "AccessDenied"
    assert bucket.get("key") == b"kept"


def test_a_form_upload_is_refused_before_its_body_is_read(gateway):
    host, port = gateway.address.split(":")
    head = f"POST /b HTTP/1.1\r\nHost: {host}\r\nContent-Type: multipart/form-data; boundary=b\r\n"
    with socket.create_connection((host, int(port)), timeout=20) as connection:
        connection.sendall(f"{head}Content-Length: {1 << 30}\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 403")


def test_keys_have_their_tokens_rights(node, gateway, client, bucket):
    url, other = f"http://{gateway.address}", node.new_bucket()
    bucket.put("key", b"value")
    token = client.create_token("s3-reader", {bucket.name: "read"})
    access, secret = keys_of(node, token)
    s3, at = connect(url, (access, secret)), {"Bucket": bucket.name, "Key": "key"}
    assert [listed["Name"] for listed in s3.list_buckets()["Buckets"]] == [bucket.name]
    assert refusal(s3.get_object, Bucket=other, Key="key") == "AccessDenied"
    assert refusal(s3.list_objects_v2, Bucket=other) == "AccessDenied"
    assert refusal(connect(url, (access, "wrong")).get_object, **at) == "SignatureDoesNotMatch"
    assert refusal(connect(url, ("wrong", secret)).get_object, **at) == "InvalidAccessKeyId"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert direct.open(s3.generate_presigned_url("get_object", at)).read() == b"value"
    with pytest.raises(urllib.error.HTTPError, match="403"):
        direct.open(f"{url}/{bucket.name}/key")

    started = subprocess.run(command(node, "s3-gateway", token=token), capture_output=True, text=True, check=False)
    assert started.returncode == 2
    assert "may read every bucket" in started.stderr
    client.revoke_token("s3-reader")
    time.sleep(1.1)
    assert refusal(s3.get_object, **at) == "InvalidAccessKeyId"


def test_rclone_copies_a_folder(node, gateway, bucket, tmp_path):
    files = {"data/large": LARGE, "data/deep/a b&c": b"small", "data/empty": b""}
    bucket.put_many(files)
    access, secret = keys_of(node)
    remote = ["--s3-provider=Other", f"--s3-endpoint=http://{gateway.address}", "--config=/dev/null"]
    remote += [f"--s3-access-key-id={access}", f"--s3-secret-access-key={secret}"]
    copy = ["rclone", "copy", *remote, f":s3:{bucket.name}", tmp_path]
    subprocess.run(copy, env={"PATH": os.environ["PATH"]}, check=True)
    assert {
        str(path.relative_to(tmp_path)): path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()
    } == files


def test_a_download_is_streamed_and_a_stalled_one_holds_up_nobody(node, bucket):
    bucket.put("huge", LARGE * 20)
    with serving(node) as gateway:
        s3, at = connect(f"http://{gateway.address}", keys_of(node)), {"Bucket": bucket.name, "Key": "huge"}
        with contextlib.closing(s3.get_object(**at)["Body"]):
            body = s3.get_object(**at)["Body"]
            assert all(body.read(len(LARGE)) == LARGE for _ in range(20))
        assert memory_mib(gateway.pid, "VmHWM") < 200


def test_https_and_no_plain_http_off_loopback(node, bucket, tmp_path):
    words = command(node, "s3-gateway", "--listen", "0.0.0.0:0")
    assert "--trusted-network" in subprocess.run(words, capture_output=True, text=True, check=False).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        words = command(node, "s3-gateway", "--listen", f"127.0.0.1:{taken.getsockname()[1]}")
        assert "--listen" in subprocess.run(words, capture_output=True, text=True, check=False).stderr

    cert, key = make_certificate(tmp_path, "IP:127.0.0.1")
    bucket.put("key", b"value")
    with serving(node, "--tls-cert", cert, "--tls-key", key) as gateway:
        s3 = connect(f"https://{gateway.address}", keys_of(node), verify=str(cert))
        assert s3.get_object(Bucket=bucket.name, Key="key")["Body"].read() == b"value"

        make_certificate(tmp_path, "IP:127.0.0.1")
        host, port = gateway.address.split(":")
        deadline = time.monotonic() + 120
        while ssl.get_server_certificate((host, int(port))) != cert.read_text():
            assert time.monotonic() < deadline, "the gateway kept its old certificate"
            time.sleep(0.1)


def test_as_a_containers_first_process_it_exits_on_sigterm(node):
    container = ["unshare", "--pid", "--fork", "--kill-child", *(["--map-root-user"] if os.geteuid() else [])]
    with serving(node, under=container) as outer:
        # Once it answers, it is listening for signals too.
        connect(f"http://{outer.address}", keys_of(node)).list_buckets()
        os.kill(int(Path(f"/proc/{outer.pid}/task/{outer.pid}/children").read_text()), signal.SIGTERM)
        assert outer.wait(60) == 128 + signal.SIGTERM


def test_no_other_version_is_passed_off_as_the_one_asked_for(s3, bucket):
    bucket.put("key", b"current")
    assert s3.get_object(Bucket=bucket.name, Key="key", VersionId="null")["Body"].read() == b"current"
    for call in s3.get_object, s3.head_object:
        with pytest.raises(s3.exceptions.ClientError, match=r"400|InvalidArgument"):
            call(Bucket=bucket.name, Key="key", VersionId="earlier")
