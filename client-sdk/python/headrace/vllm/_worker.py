"""A worker's half of the connector: carries out each step's plan, and reports what has ended."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.v1.kv_cache_interface import KVCacheConfig

from .._kv import logger
from ._blocks import BlockMover, Transfer
from ._identity import key_prefix
from ._pages import Pages
from ._plan import Blocks, Plan
from ._settings import Settings


@dataclass
class _Reloads:
    count: int = 0


@functools.cache
def _watch_reloads() -> _Reloads:
    """The keys name the weights that the engine started with, and vLLM does not tell a connector of new ones."""
    # Here, because only a worker's process has a use for this large module.
    from vllm.v1.worker.gpu_worker import Worker

    reloads, reload_weights = _Reloads(), Worker.reload_weights

    @functools.wraps(reload_weights)
    def count_and_reload(*arguments: Any, **options: Any) -> Any:
        logger.warning("the weights are being replaced, so this engine shares no KV blocks until it is restarted")
        reloads.count += 1
        return reload_weights(*arguments, **options)

    Worker.reload_weights = count_and_reload
    return reloads


class WorkerHalf:
    def __init__(
        self,
        config: VllmConfig,
        kv_cache: KVCacheConfig,
        tensors: Mapping[str, torch.Tensor],
        settings: Settings,
        folder: str,
    ) -> None:
        pages = Pages(list(tensors.values()), kv_cache.num_blocks)
        # With MLA, or with more ranks than KV heads, neighbouring ranks hold the same bytes and share their keys.
        self._replicas: int = kv_cache.kv_tp_replicas
        shard, self._replica = divmod(get_tensor_model_parallel_rank(), self._replicas)
        self.key_prefix = key_prefix(config, folder, list(tensors), pages, shard)
        self._mover = BlockMover(pages, settings.connect, settings.staging_bytes)
        self._loads: dict[str, tuple[Transfer, list[int]]] = {}
        self._saves: dict[str, list[Transfer]] = {}
        self._finished: set[str] = set()
        self._failed_blocks: set[int] = set()
        self._reloads = _watch_reloads()
        self._reloads_at_start = self._reloads.count

    def cancel_saves(self, plan: Plan) -> None:
        for request_id in plan.preempted:
            for transfer in self._saves.pop(request_id, ()):
                self._mover.cancel(transfer)

    def start_loads(self, plan: Plan) -> None:
        self._finished |= plan.finished
        for request_id, blocks in plan.loads.items():
            usable = blocks if self._has_first_weights() else Blocks([], [])
            self._loads[request_id] = self._mover.load(self._keys(usable), usable.ids), blocks.ids

    def start_saves(self, plan: Plan) -> None:
        if not self._has_first_weights():
            return
        for request_id, blocks in plan.saves.items():
            # Replicas take turns, by the blocks' numbers.
            own = [at for at, block in enumerate(blocks.ids) if block % self._replicas == self._replica]
            keys = self._keys(blocks)
            transfer = self._mover.save([keys[at] for at in own], [blocks.ids[at] for at in own])
            earlier = [it for it in self._saves.get(request_id, ()) if not it.ended.is_set()]
            self._saves[request_id] = [*earlier, transfer]

    def take_saved(self) -> set[str]:
        """The finished requests whose blocks may be freed."""
        saved = {name for name in self._finished if all(it.ended.is_set() for it in self._saves.get(name, ()))}
        self._finished -= saved
        for request_id in saved:
            self._saves.pop(request_id, None)
        return saved

    def take_loaded(self) -> set[str]:
        """The requests whose loads have ended, well or not."""
        loaded = {request_id for request_id, (transfer, _) in self._loads.items() if transfer.ended.is_set()}
        for request_id in loaded:
            transfer, block_ids = self._loads.pop(request_id)
            self._failed_blocks.update(block_ids[transfer.moved :])
        return loaded

    def take_failed_blocks(self) -> set[int]:
        failed, self._failed_blocks = self._failed_blocks, set()
        return failed

    def close(self) -> None:
        self._mover.close()

    def _has_first_weights(self) -> bool:
        return self._reloads.count == self._reloads_at_start

    def _keys(self, blocks: Blocks) -> list[str]:
        return [self.key_prefix + name for name in blocks.names]
