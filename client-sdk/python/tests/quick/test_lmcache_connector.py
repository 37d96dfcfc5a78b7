import select
import threading

import pytest

from headrace import UntrustedError
from headrace.lmcache import HeadraceConnector


def outcome(connector, ticket):
    assert select.select([connector.event_fd()], [], [], 60)[0]
    ((ended, succeeded, _, successes),) = connector.drain_completions()
    assert ended == ticket and not select.select([connector.event_fd()], [], [], 0)[0]
    return succeeded, successes


def test_only_a_block_of_the_right_size_is_a_hit(node):
    connector = HeadraceConnector(bucket=node.new_bucket(immutable=True), time_limit=60, **node.options)
    keys, blocks = ["right", "short", "long"], [memoryview(data) for data in (b"1234", b"123", b"12345")]
    for _ in range(2):
        assert outcome(connector, connector.submit_batch_set(keys, blocks)) == (True, [True] * 3)
    buffers = [memoryview(bytearray(4)) for _ in range(4)]
    assert outcome(connector, connector.submit_batch_get([*keys, "absent"], buffers)) == (True, [True] + [False] * 3)
    assert buffers[0] == b"1234"
    assert outcome(connector, connector.submit_batch_delete(["long"])) == (True, [True])
    assert outcome(connector, connector.submit_batch_exists(keys)) == (True, [True, True, False])


def test_a_silent_or_dead_node_is_a_miss(doomed_node, caplog):
    options = {"bucket": doomed_node.new_bucket(), "time_limit": 0.2, **doomed_node.options}
    block = memoryview(bytearray(4))

    def misses(connector):
        assert outcome(connector, connector.submit_batch_exists(["key"])) == (True, [False])
        assert outcome(connector, connector.submit_batch_get(["key"], [block])) == (True, [False])
        assert outcome(connector, connector.submit_batch_set(["key"], [block])) == (False, [False])

    doomed_node.client().bucket(options["bucket"]).put("key", block)
    connector = HeadraceConnector(**options)
    with doomed_node.paused():
        misses(connector)
    doomed_node.kill()
    misses(connector)
    misses(HeadraceConnector(**options))
    assert "count as misses" in caplog.text


def test_closing_gives_the_memory_back(node, bucket):
    connector, memory = HeadraceConnector(bucket=bucket.name, time_limit=60, **node.options), bytearray(4)
    with node.paused():
        connector.submit_batch_get(["key"], [memoryview(memory)])
        connector.close()
        memory.clear()
    assert connector.drain_completions() == []


def test_wrong_settings_stop_the_start(node):
    with pytest.raises(FileNotFoundError, match="headrace bucket create typo --immutable"):
        HeadraceConnector(bucket="typo", time_limit=60, **node.options)
    with pytest.raises(PermissionError):
        HeadraceConnector(time_limit=60, **node.options | {"token": "wrong"})
    with pytest.raises(UntrustedError):
        HeadraceConnector(time_limit=60, tls_name="cache", **node.options)


def test_one_thread_drains_what_another_submits(bucket, node):
    connector = HeadraceConnector(bucket=bucket.name, time_limit=60, **node.options)
    bucket.put("key", b"1234")
    drained, count = threading.Semaphore(0), 100

    def submit():
        for _ in range(count):
            connector.submit_batch_get(["key"], [memoryview(bytearray(4))])
            drained.acquire(timeout=60)

    threading.Thread(target=submit, daemon=True).start()
    for ticket in range(count):
        # Without waiting, so that it contends for the GIL whenever the submitter lets go of it.
        while not (completions := connector.drain_completions()):
            pass
        assert completions == [(ticket, True, "", [True])]
        drained.release()
