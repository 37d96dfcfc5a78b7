"""An L2 adapter for LMCache's server, which loads it as a `plugin`. A block is one object."""

from __future__ import annotations

import ctypes
import itertools
import threading
from collections.abc import Sequence
from typing import Any, NoReturn

from lmcache.lmcache_native import Bitmap
from lmcache.v1.distributed.api import MemoryLayoutDesc, MemoryResidency, MemorySegment, MemoryTags, ObjectKey
from lmcache.v1.distributed.internal_api import L1MemoryDesc, L2StoreResult
from lmcache.v1.distributed.l2_adapters.base import L2AdapterInterface
from lmcache.v1.memory_management import MemoryObj
from lmcache.v1.platform import create_event_notifier

from . import InvalidError
from ._background import BackgroundCalls, Outcome
from ._kv import BUCKET_SETTINGS, KvBucket
from ._lmcache_keys import BlockKeys, TypesSeen
from ._native import Call

SETTINGS = ("namespace", "kv_cache_dtype", *BUCKET_SETTINGS)
UPGRADE = (
    "HeadraceConnector was removed, because a native_plugin cannot tell blocks of different types or weights apart. "
    """Use --l2-adapter '{"type": "plugin", "module_path": "headrace.lmcache", "class_name": "HeadraceAdapter", """
    """"adapter_params": {"bucket": "kv", "namespace": "NAME"}}', where NAME stands for the weights that you serve"""
)


def __getattr__(name: str) -> NoReturn:
    """LMCache prints this message when its settings name a class that is not here."""
    raise AttributeError(UPGRADE if name == "HeadraceConnector" else f"module {__name__!r} has no attribute {name!r}")


class _Results:
    """The ended tasks of one kind, and the descriptor on which LMCache waits for them."""

    def __init__(self) -> None:
        self.notifier = create_event_notifier()
        self._lock = threading.Lock()
        self._by_task: dict[int, Any] = {}

    def add(self, task: int, result: Any) -> None:
        with self._lock:
            self._by_task[task] = result
        self.notifier.notify()

    def take(self, task: int) -> Any:
        with self._lock:
            return self._by_task.pop(task, None)

    def take_all(self) -> dict[int, Any]:
        with self._lock:
            taken, self._by_task = self._by_task, {}
        return taken


class HeadraceAdapter(L2AdapterInterface):
    """`settings` are LMCache's `adapter_params`. No task blocks its caller, and one that fails is a miss."""

    def __init__(self, settings: dict[str, Any], l1_memory_desc: L1MemoryDesc | None = None) -> None:
        super().__init__()
        if unknown := sorted(set(settings) - set(SETTINGS)):
            raise InvalidError(f'"adapter_params" has no setting {unknown[0]!r}; it takes {", ".join(SETTINGS)}')
        self._keys = BlockKeys(settings.get("namespace"), settings.get("kv_cache_dtype"))
        self._kv = KvBucket(**{name: settings[name] for name in BUCKET_SETTINGS if name in settings})
        self._bucket = self._kv.bucket._native
        if l1_memory_desc is not None:
            self._kv.client.register((ctypes.c_ubyte * l1_memory_desc.size).from_address(l1_memory_desc.ptr))
        self._types = TypesSeen()
        self._tasks = itertools.count()
        self._stores, self._lookups, self._loads = _Results(), _Results(), _Results()
        # By group of layers. LMCache's own check and benchmark look blocks up without a layout.
        self._stored_layouts: dict[int, MemoryLayoutDesc] = {}
        # What each block added to LMCache's count of used bytes, for an eviction policy to take off again.
        self._counted_bytes: dict[ObjectKey, int] = {}
        self._calls = BackgroundCalls()

    def get_store_event_fd(self) -> int:
        return int(self._stores.notifier.fileno())

    def get_lookup_and_lock_event_fd(self) -> int:
        return int(self._lookups.notifier.fileno())

    def get_load_event_fd(self) -> int:
        return int(self._loads.notifier.fileno())

    def submit_store_task(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> int:
        task, sizes = next(self._tasks), [block.get_size() for block in objects]
        for group, block in {key.object_group_id: block for key, block in zip(keys, objects, strict=True)}.items():
            self._stored_layouts[group] = MemoryLayoutDesc(block.get_shapes(), block.get_dtypes())

        def put() -> Call[list[bool]]:
            names, buffers = self._names(keys, objects), [block.byte_array for block in objects]
            self._types.check(keys)
            return self._bucket.put_many(zip(names, buffers, strict=True), if_absent=True)

        def on_end(outcome: Outcome) -> None:
            stored = self._kv.stored(len(keys), outcome)
            stored_sizes = list(itertools.compress(sizes, stored))
            try:
                self._count_stored(list(itertools.compress(keys, stored)), stored_sizes)
            finally:
                self._stores.add(task, L2StoreResult(all(stored), sum(stored_sizes)))

        self._calls.submit(put, on_end)
        return task

    def pop_completed_store_tasks(self) -> dict[int, L2StoreResult]:
        return self._stores.take_all()

    def submit_lookup_and_lock_task(
        self, keys: list[ObjectKey], group_layout_descs: dict[int, MemoryLayoutDesc]
    ) -> int:
        """Locks nothing: a block that is evicted before its load is a miss then."""
        task = next(self._tasks)
        layouts = self._stored_layouts | {group: desc for group, desc in group_layout_descs.items() if desc.shapes}

        def name(key: ObjectKey) -> str:
            layout = layouts.get(key.object_group_id)
            if layout is None:
                raise InvalidError("LMCache looked blocks up without saying their shapes and types")
            return self._keys.name(key, layout.shapes, layout.dtypes)

        def on_end(outcome: Outcome) -> None:
            self._lookups.add(task, _bitmap(self._kv.found(len(keys), outcome)))

        self._calls.submit(lambda: self._bucket.exists_many([name(key) for key in keys]), on_end)
        return task

    def query_lookup_and_lock_result(self, task_id: int) -> Bitmap | None:
        return self._lookups.take(task_id)

    def submit_unlock(self, keys: list[ObjectKey]) -> None:
        """A lookup locked nothing."""

    def submit_load_task(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> int:
        task, sizes = next(self._tasks), [block.get_size() for block in objects]

        def get() -> Call[list[int | None]]:
            return self._bucket.get_many_into(self._names(keys, objects), [block.byte_array for block in objects])

        def on_end(outcome: Outcome) -> None:
            filled = self._kv.filled(sizes, outcome)
            self._loads.add(task, _bitmap(filled))
            if loaded := list(itertools.compress(keys, filled)):
                self._notify_keys_accessed(loaded)

        self._calls.submit(get, on_end)
        return task

    def query_load_result(self, task_id: int) -> Bitmap | None:
        return self._loads.take(task_id)

    def delete(self, keys: list[ObjectKey]) -> None:
        """Removes these blocks in every layout, because LMCache does not say which one it means."""
        if not keys or not self._kv.succeeds(lambda: self._delete(keys)):
            return
        self._notify_keys_deleted(keys, [self._counted_bytes.pop(key, 0) for key in keys])

    def get_memory_tags(self) -> MemoryTags:
        return MemoryTags(MemorySegment.STORAGE, MemoryResidency.REMOTE)

    def report_status(self) -> dict[str, Any]:
        """A cluster that is down is not ill health, since the engines go on without it."""
        return {"is_healthy": self._calls.is_running(), "type": "headrace", "bucket": self._kv.bucket.name}

    def close(self) -> None:
        """Once this returns, nothing touches LMCache's memory any more."""
        self._calls.close()
        self._kv.client.close()
        for results in (self._stores, self._lookups, self._loads):
            results.notifier.close()

    def _names(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> list[str]:
        """The keys in the bucket of blocks that are, or will be, in LMCache's memory."""
        names = []
        for key, block in zip(keys, objects, strict=True):
            dtypes = block.get_dtypes()
            self._types.add(key, dtypes)
            names.append(self._keys.name(key, block.get_shapes(), dtypes))
        return names

    def _delete(self, keys: list[ObjectKey]) -> None:
        bucket, folders = self._kv.bucket, [self._keys.folder(key) for key in keys]
        layouts = {folder: [entry.name for entry in bucket.list(folder, delimiter="/")] for folder in set(folders)}
        pairs = zip(keys, folders, strict=True)
        bucket.delete_many([self._keys.name_in(layout, key) for key, folder in pairs for layout in layouts[folder]])

    def _count_stored(self, keys: list[ObjectKey], sizes: list[int]) -> None:
        if not keys:
            return
        # Without a listener nothing evicts through this adapter, and a record of every block would only grow.
        if self._listeners:
            added = [0 if key in self._counted_bytes else size for key, size in zip(keys, sizes, strict=True)]
            self._counted_bytes.update(zip(keys, sizes, strict=True))
            sizes = added
        self._notify_keys_stored(keys, sizes)


def _bitmap(flags: Sequence[bool]) -> Bitmap:
    bitmap = Bitmap(len(flags))
    bitmap.batched_set([index for index, flag in enumerate(flags) if flag])
    return bitmap
