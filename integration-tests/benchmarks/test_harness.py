"""The parts of the benchmarks that decide what a page says, and that end their servers. Nothing here is timed."""

import sys
import time
from pathlib import Path

import page
import pytest
from cells import MIB, MIXED, even
from processes import BenchmarkError, Host, free_port, output
from report import Report
from rounds import middle_mean

# Like ssh, it is not the parent of what it starts, and killing it ends nothing there.
FAR_SHELL = ["setsid", "--fork", "--wait"]


def judged(ratio, cost=1.0):
    report = Report()
    report.judge("gets", "ratio", "small", ratio, 2)
    report.judge("gets", "cost", "small", cost, 1.25, at_most=True)
    return report


def test_a_target_is_met_at_its_limit_and_the_worst_miss_comes_first():
    assert judged(2, 1.25).missed() == []
    assert [line.split()[1] for line in judged(1.9, 2.5).missed()] == ["cost", "ratio"]
    assert [line.split()[1] for line in judged(0, 1.26).missed()] == ["ratio", "cost"]


def test_a_benchmark_rewrites_only_its_block_and_the_summary(tmp_path):
    path = tmp_path / "page.md"
    page.write(path, "one", judged(3), "run one")
    path.write_text(path.read_text() + "\nWritten by hand.\n")
    page.write(path, "two", judged(4), "run two")
    rest = path.read_text().split("<!-- end one -->")[1]
    page.write(path, "one", judged(1.5), "run one")
    text = path.read_text()
    assert text.endswith(rest) and "Written by hand." in rest and "4.00" in rest
    assert "**1.50** ✗" in text and "3.00" not in text
    assert "| [`one`](#one) | **1 of 2** ✗ |\n| [`two`](#two) | 2 of 2 |" in text


def test_the_page_has_a_block_for_each_benchmark():
    import main

    text = (main.ROOT / "docs/performance.md").read_text()
    assert [name for name in main.BENCHMARKS if f"<!-- begin {name} -->" not in text] == []


def test_a_figure_is_the_mean_of_the_middle_rounds():
    assert middle_mean([100, 2, 0, 3, 7]) == 4
    assert middle_mean([1, 3]) == 2


def test_a_load_is_large_if_most_of_its_bytes_are():
    assert MIXED.reaches(MIB) and even(MIB, 1).reaches(MIB) and not even(MIB - 1, 64).reaches(MIB)


@pytest.mark.parametrize("shell", [[], FAR_SHELL])
def test_a_server_and_its_children_end_with_the_block(tmp_path, shell):
    host, port = Host(tmp_path, tmp_path, shell=shell), free_port()
    listen = f"import socket, time; it = socket.create_server(('127.0.0.1', {port})); time.sleep(120)"
    with host.serve("parent", ["sh", "-c", '"$@" & wait', "sh", sys.executable, "-c", listen], port) as server:
        assert server.usage()[0] > 0
    deadline = time.monotonic() + 60
    while host.listens_on(port):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("shell", [[], FAR_SHELL])
def test_words_and_failures_pass_through_a_shell(tmp_path, shell):
    text = "it's $HOME; `id`\n{}"
    assert Path(Host(tmp_path, tmp_path, shell=shell).write("a b", text)).read_text() == text
    with pytest.raises(BenchmarkError, match="exited 3"):
        output(["sh", "-c", "exit 3"], shell=shell)
