import gc
import gzip
import os
import pickle
import random
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
from fsspec.tests import abstract

import headrace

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


@pytest.mark.filterwarnings("ignore:.*was not stored")
@pytest.mark.parametrize("compression", [None, "gzip", "zip"])
@pytest.mark.parametrize(("mode", "half"), [("wb", b"half"), ("w", "half")])
def test_a_failed_block_stores_nothing(node, fs, bucket, mode, half, compression):
    bucket.put("key", b"old")
    url, options = f"headrace://{bucket.name}/key", {"mode": mode, "compression": compression}

    def fail_in(opened):
        with pytest.raises(KeyError), opened as files:
            for file in files if isinstance(files, list) else [files]:
                file.write(half)
            raise KeyError

    fail_in(fs.open(url, **options))
    fail_in(fsspec.open(url, **options, **node.options))
    fail_in(fsspec.open_files([url, f"{url}-2"], **options, **node.options))
    with fs.transaction:
        fail_in(fs.open(url, **options))
    gc.collect()
    assert bucket.get_many(["key", "key-2"]) == [b"old", None]


@pytest.mark.filterwarnings("ignore:.*was not stored")
@pytest.mark.parametrize("options", [{"encoding": "typo"}, {"compression": "typo"}])
def test_a_failed_open_stores_nothing(fs, bucket, options):
    bucket.put("key", b"old")
    with pytest.raises((LookupError, ValueError)):
        fs.open(f"{bucket.name}/key", "w", **options)
    gc.collect()
    assert bucket.get("key") == b"old"


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize(("mode", "half"), [("wb", b"half"), ("w", "half")])
def test_a_file_that_is_never_closed_stores_nothing(fs, bucket, mode, half, compression):
    bucket.put("key", b"whole")
    with pytest.warns(RuntimeWarning, match="never closed"):
        fs.open(f"{bucket.name}/key", mode, compression=compression).write(half)
    assert bucket.get("key") == b"whole"


@pytest.mark.parametrize(("mode", "data"), [("xb", b"data"), ("x", "data")])
def test_closing_a_compressed_file_stores_it_or_raises(fs, bucket, mode, data):
    first, second = (fs.open(f"{bucket.name}/key", mode, compression="gzip") for _ in range(2))
    with first:
        first.write(data)
    assert gzip.decompress(bucket.get("key")) == b"data"
    with pytest.raises(FileExistsError), second:
        second.write(data)


def test_a_copy_passes_over_a_missing_source_but_not_a_missing_bucket(fs, bucket):
    bucket.put("folder/file", b"data")
    with pytest.raises(headrace.NoSuchBucketError):
        fs.cp(f"{bucket.name}/folder", "no-such-bucket/folder", recursive=True)
    sources, targets = ([f"{bucket.name}/{key}" for key in keys] for keys in (["absent", "folder/file"], "ab"))
    with pytest.raises(FileNotFoundError):
        fs.cp(sources, targets)
    fs.cp(sources, targets, recursive=True)
    assert bucket.get_many(["a", "b"]) == [None, b"data"]


def test_a_move_keeps_what_it_cannot_store(node, fs, bucket):
    files = {f"{bucket.name}/a/file": b"a", f"{bucket.name}/b/file": b"b"}
    fs.pipe(files)
    with pytest.raises(ValueError, match="both"):
        fs.mv(list(files), f"{bucket.name}/c/")
    immutable = node.new_bucket(immutable=True)
    fs.pipe(f"{immutable}/taken", b"other")
    with pytest.raises(FileExistsError):
        fs.mv(f"{bucket.name}/a/file", f"{immutable}/taken")
    assert fs.cat(bucket.name, recursive=True) == files
    fs.mv(f"{bucket.name}/a", f"{immutable}/free", recursive=True)
    assert fs.cat(f"{immutable}/free/file") == b"a" and not bucket.exists("a/file")


def test_a_get_replaces_a_local_file_whole_or_not_at_all(fs, bucket, tmp_path):
    class Interrupting(fsspec.Callback):
        def relative_update(self, inc=1):
            raise KeyboardInterrupt

    bucket.put("key", bytes(9 * MIB))
    path, file, link = f"{bucket.name}/key", tmp_path / "file", tmp_path / "link"
    file.write_bytes(b"old")
    file.chmod(0o640)
    link.symlink_to(file)
    for target in (file, tmp_path / "new"):
        with pytest.raises(KeyboardInterrupt):
            fs.get_file(path, target, callback=Interrupting())
    assert file.read_bytes() == b"old" and sorted(tmp_path.iterdir()) == [file, link]
    fs.get(path, str(link))
    assert (file.stat().st_size, file.stat().st_mode & 0o777, link.is_symlink()) == (9 * MIB, 0o640, True)


def test_a_get_writes_into_a_pipe(fs, bucket, tmp_path):
    bucket.put("key", b"data")
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        fs.get(f"{bucket.name}/key", str(pipe))
        assert reader.read() == b"data"


def test_a_get_stays_in_its_folder(fs, bucket, tmp_path, monkeypatch):
    # Only the newest fsspec checks this itself.
    monkeypatch.setattr("fsspec.spec.check_contained", lambda *_: None, raising=False)
    bucket.put_many({"folder/../../outside": b"data", "folder/file": b"data", "plain/file": b"data"})
    with pytest.raises(ValueError, match="inside"):
        fs.get(f"{bucket.name}/folder", str(tmp_path / "a/b"), recursive=True)
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "a").mkdir()
    fs.get(f"{bucket.name}/plain", str(tmp_path / "a/../b"), recursive=True)
    assert (tmp_path / "b/file").read_bytes() == b"data"


def keys_of(bucket):
    return [entry.name for entry in bucket.list()]


def test_an_exact_name_wins_over_a_pattern(fs, bucket, tmp_path):
    bucket.put_many({"img[7].png": b"exact", "img7.png": b"match", "d[1]/a": b"exact", "d1/a": b"match"})
    exact = f"{bucket.name}/img[7].png"
    assert (fs.cat(exact), fs.cat([exact])) == (b"exact", {exact: b"exact"})
    fs.get(exact, str(tmp_path / "out"))
    fs.copy(exact, f"{bucket.name}/copy")
    fs.mv(f"{bucket.name}/d[1]", f"{bucket.name}/moved", recursive=True)
    assert [(tmp_path / "out").read_bytes(), *bucket.get_many(["copy", "moved/a"])] == [b"exact"] * 3
    fs.rm(exact)
    assert keys_of(bucket) == ["copy", "d1/a", "img7.png", "moved/a"]
    assert fs.cat(f"{bucket.name}/img[0-9].png") == {f"{bucket.name}/img7.png": b"match"}


def test_a_slash_names_the_folder_and_not_the_key_before_it(fs, bucket):
    bucket.put_many({"run": b"key", "run/log": b"log"})
    assert (fs.isdir(f"{bucket.name}/run/"), fs.isdir(f"{bucket.name}/run")) == (True, False)
    fs.copy(f"{bucket.name}/run/", f"{bucket.name}/copy", recursive=True)
    fs.rm(f"{bucket.name}/run/", recursive=True)
    with pytest.raises(FileNotFoundError):
        fs.rm(f"{bucket.name}/run/", recursive=True)
    assert keys_of(bucket) == ["copy/log", "run"]


def test_a_folder_goes_with_its_markers(fs, bucket):
    bucket.put_many({f"{top}/{name}": b"" for top in "ab" for name in ["", "empty/", "full/", "full/x"]})
    fs.rm(f"{bucket.name}/a", recursive=True)
    fs.mv(f"{bucket.name}/b", f"{bucket.name}/c", recursive=True)
    assert keys_of(bucket) == ["c/full/x"]


def test_a_folder_with_one_file_in_reach_stays_a_folder(fs, bucket, tmp_path):
    bucket.put_many({"a/top": b"top", "a/deep/x": b"x"})
    fs.copy(f"{bucket.name}/a", f"{bucket.name}/c", recursive=True, maxdepth=1)
    fs.get(f"{bucket.name}/a", str(tmp_path / "c"), recursive=True, maxdepth=1)
    assert (keys_of(bucket), (tmp_path / "c/top").read_bytes()) == (["a/deep/x", "a/top", "c/top"], b"top")
