import pickle
import random
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
from fsspec.tests import abstract

MIB = 1 << 20


@pytest.fixture
def fs(node):
    return fsspec.filesystem("headrace", **node.options)


class Fixtures(abstract.AbstractFixtures):
    @pytest.fixture
    def fs(self, node):
        return fsspec.filesystem("headrace", **node.options)

    @pytest.fixture
    def fs_path(self, bucket):
        return bucket.name

    @pytest.fixture
    def supports_empty_directories(self):
        return False


class TestCopy(abstract.AbstractCopyTests, Fixtures):
    pass


class TestGet(abstract.AbstractGetTests, Fixtures):
    pass


class TestPut(abstract.AbstractPutTests, Fixtures):
    pass


class TestPipe(abstract.AbstractPipeTests, Fixtures):
    pass


class TestOpen(abstract.AbstractOpenTests, Fixtures):
    pass


@pytest.mark.parametrize("size", [0, 1000, 5 * MIB])
def test_ranges_are_python_slices(fs, bucket, size):
    data, path = random.randbytes(size), f"headrace://{bucket.name}/key"
    fs.pipe_file(path, data)
    ranges = [(None, None), (3, None), (None, 7), (-9, None), (2, -2), (8, 4), (0, size + 9), (size + 1, None)]
    expected = [data[start:end] for start, end in ranges]
    found = [fs.cat_file(path, start, end) for start, end in ranges]
    assert found == expected and {type(each) for each in found} == {bytes}
    assert fs.cat_ranges([path] * len(ranges), *map(list, zip(*ranges, strict=True))) == expected


def test_batches_and_their_misses(fs, bucket):
    files = {f"{bucket.name}/folder/{n}": bytes([n]) * (n % 2 * MIB + n) for n in range(5)}
    absent = f"{bucket.name}/absent"
    fs.pipe(files)
    assert fs.cat(f"{bucket.name}/folder/*") == fs.cat(bucket.name, recursive=True) == files
    assert fs.cat([*files, absent], on_error="omit") == files
    assert isinstance(fs.cat([absent], on_error="return")[absent], FileNotFoundError)
    for call in (fs.cat, fs.open, fs.rm, fs.ls, fs.info, lambda path: fs.cat([path])):
        with pytest.raises(FileNotFoundError):
            call(absent)


def test_nothing_is_lost_by_mistake(fs, bucket):
    folder = f"{bucket.name}/folder"
    fs.pipe(f"{folder}/file", b"data")
    for call in (fs.rm, fs.rmdir, fs.open, lambda path: fs.mv(path, f"{bucket.name}/elsewhere")):
        with pytest.raises(OSError):
            call(folder)
    fs.mv(f"{folder}/file", f"headrace://{folder}/file")
    fs.mv(f"{folder}/file", f"{folder}/")
    fs.mv(f"{folder}/*", folder)
    assert fs.cat(f"{folder}/file") == b"data"
    fs.mv(folder, f"{folder}/inner", recursive=True)
    assert fs.cat(bucket.name, recursive=True) == {f"{folder}/inner/file": b"data"}
    fs.rm(bucket.name, recursive=True)
    assert fs.ls(bucket.name) == [] and bucket.name in fs.ls("", detail=False)


def test_a_transaction_stores_at_its_end_or_not_at_all(fs, bucket):
    with fs.transaction:
        fs.pipe(f"{bucket.name}/kept", b"data")
        assert not bucket.exists("kept")
    with pytest.raises(KeyError), fs.transaction:
        fs.pipe(f"{bucket.name}/dropped", b"data")
        raise KeyError
    assert bucket.get_many(["kept", "dropped"]) == [b"data", None]


def test_a_move_in_a_failed_transaction_keeps_the_object(fs, bucket):
    bucket.put("old", b"data")
    with pytest.raises(KeyError), fs.transaction:
        fs.cp_file(f"{bucket.name}/old", f"{bucket.name}/copy")
        fs.mv(f"{bucket.name}/old", f"{bucket.name}/new")
        raise KeyError
    assert bucket.get_many(["old", "copy", "new"]) == [None, None, b"data"]


def test_a_miss_on_a_plain_web_server_is_a_miss(node, fs, tmp_path):
    (tmp_path / "present").write_bytes(b"data")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        name = node.new_bucket(origin=f"http://127.0.0.1:{server.server_port}", immutable=True)
        assert not fs.exists(f"{name}/absent")
        assert fs.cat([f"{name}/present", f"{name}/absent"], on_error="omit") == {f"{name}/present": b"data"}
        server.shutdown()


def test_urls_text_compression_and_pickling(node, fs, bucket):
    url = f"headrace://{bucket.name}/a b?#%20.gz"
    with fs.open(url, "w", compression="infer") as file:
        file.write("line\n")
    with pickle.loads(pickle.dumps(fs)).open(url, "r", compression="infer") as file:
        assert file.read() == "line\n"
    assert bucket.get("a b?#%20.gz")[:2] == b"\x1f\x8b"


def test_a_failure_is_not_a_miss(node, bucket):
    with pytest.raises(PermissionError):
        fsspec.filesystem("headrace", **node.options | {"token": "wrong"}).exists(f"{bucket.name}/key")
