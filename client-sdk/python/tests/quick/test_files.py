import io
import random
import zipfile

import pytest

import headrace

MIB = 1 << 20
DATA = random.Random(0).randbytes(13 * MIB + 5)


@pytest.mark.parametrize("seed", range(4))
def test_a_reader_acts_like_bytes_io(bucket, seed):
    bucket.put("key", DATA)
    choices, model = random.Random(seed), io.BytesIO(DATA)
    with bucket.open("key") as file:
        for _ in range(25):
            target = choices.choice([choices.randrange(len(DATA) + 100), model.tell() + choices.randrange(300_000)])
            assert file.seek(target) == model.seek(target)
            size = choices.choice([0, 1, 5000, 70_000, 300_000])
            for _ in range(choices.randrange(12)):
                assert file.read(size) == model.read(size)
            mine, theirs = (bytearray(size * 15) for _ in range(2))
            if choices.random() < 0.3:
                assert (file.readinto(mine), mine) == (model.readinto(theirs), theirs)
            assert (file.readline(), file.tell()) == (model.readline(), model.tell())
        assert file.seek(-5 * MIB, io.SEEK_END) == model.seek(-5 * MIB, io.SEEK_END)
        assert (file.read(4 * MIB), file.read(), file.read()) == (model.read(4 * MIB), model.read(), b"")
        with pytest.raises(ValueError):
            file.seek(-1)
    with pytest.raises(ValueError, match="closed"):
        file.read()


def test_a_scan_is_read_ahead(node, bucket):
    bucket.put("key", DATA)
    with bucket.open("key") as file:
        scanned = b"".join(file.read(100_000) for _ in range(20))
        assert file.raw._requested > len(scanned) + MIB
        assert scanned + b"".join(iter(lambda: file.read(100_000), b"")) == DATA


def test_a_reader_never_mixes_versions(bucket):
    bucket.put("key", DATA)
    with bucket.open("key") as file:
        assert file.read(10) == DATA[:10]
        bucket.put("key", bytes(len(DATA)))
        file.seek(MIB)
        try:
            assert file.read(10) == DATA[MIB:][:10]
        except headrace.GoneError:
            assert file.tell() == MIB


def test_a_writer_stores_on_close_and_keeps_no_buffer(bucket):
    buffer = bytearray(DATA[: 8 * MIB])
    with bucket.open("key", "wb") as file:
        assert file.write(buffer) == 8 * MIB
        buffer[:] = b"reused"
        file.write(DATA[8 * MIB :])
        assert (file.tell(), bucket.exists("key")) == (len(DATA), False)
    assert bucket.get("key") == DATA


def test_an_unfinished_writer_stores_nothing(bucket):
    bucket.put("key", b"old")
    with pytest.raises(KeyError), bucket.open("key", "wb") as file:
        file.write(b"half")
        raise KeyError
    with pytest.warns(RuntimeWarning, match="never closed"):
        bucket.open("key", "wb").write(b"half")
    assert bucket.get("key") == b"old"


def test_a_close_during_an_exception_stores_or_raises(bucket):
    cut_short, whole, committed = (bucket.open(key, "wb") for key in ("cut short", "whole", "committed"))
    try:
        raise KeyError
    except KeyError:
        with pytest.raises(KeyError, match="not stored"):
            cut_short.close()
        with whole:
            whole.write(b"data")
        committed.commit()
        committed.close()
        with io.TextIOWrapper(bucket.open("report", "wb")) as report:
            report.write("failed")
    assert bucket.get_many(["cut short", "whole", "committed", "report"]) == [None, b"data", b"", b"failed"]


def test_a_generator_that_is_left_early_says_that_it_stored_nothing(bucket):
    def lines():
        file = bucket.open("lines", "wb")
        try:
            yield file.write(b"first")
        finally:
            file.close()

    running = lines()
    next(running)
    with pytest.warns(RuntimeWarning, match="not stored"):
        running.close()
    assert bucket.get("lines") is None


def test_only_one_exclusive_writer_wins(bucket):
    first, second = bucket.open("key", "xb"), bucket.open("key", "xb")
    first.write(b"first")
    first.close()
    for late in (second.close, lambda: bucket.open("key", "xb")):
        with pytest.raises(FileExistsError):
            late()
    assert bucket.get("key") == b"first"


def test_the_standard_library_takes_these_files(bucket):
    with bucket.open("zip", "wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("name", "contents")
    assert zipfile.ZipFile(bucket.open("zip")).read("name") == b"contents"
    with io.TextIOWrapper(bucket.open("text", "wb"), "utf-8") as file:
        file.write("één\ntwee\n")
    assert list(io.TextIOWrapper(bucket.open("text"), "utf-8")) == ["één\n", "twee\n"]
