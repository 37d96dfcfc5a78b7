"""vLLM's KV connector interface. The scheduler and each worker make one connector, and use one half of it."""

from collections.abc import Mapping
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

from ._identity import weights_folder
from ._plan import Greeting, Plan
from ._scheduler import SchedulerHalf
from ._settings import Settings
from ._support import check_supported
from ._worker import WorkerHalf


class HeadraceConnector(KVConnectorBase_V1):
    """Shares the KV blocks of prefixes between engines, through a bucket."""

    _scheduler: SchedulerHalf
    _worker: WorkerHalf

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = Settings(self._kv_transfer_config.kv_connector_extra_config)
        check_supported(vllm_config, kv_cache_config)
        self._folder = weights_folder(vllm_config, self._settings.namespace)
        # By default vLLM fails a request whose load fails, but a cache may evict a block at any time. The scheduler
        # reads this setting after it has made its connector.
        self._kv_transfer_config.kv_load_failure_policy = "recompute"

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def shutdown(self) -> None:
        # A start that failed may have made neither.
        if hasattr(self, "_scheduler"):
            self._scheduler.close()
        if hasattr(self, "_worker"):
            self._worker.close()

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Mapping[tuple[int, int], Greeting]) -> None:
        if not hasattr(self, "_scheduler"):
            prefixes = sorted({greeting.key_prefix for greeting in metadata.values()})
            self._scheduler = SchedulerHalf(self._vllm_config, self._settings, prefixes)

    def on_new_request(self, request: Request) -> None:
        self._scheduler.add(request)

    def may_load_async(self, request: Request) -> bool:
        return bool(self._kv_transfer_config.is_kv_consumer)

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._scheduler.loadable_tokens(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, blocks.get_block_ids()[0], num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Plan:
        return self._scheduler.plan(scheduler_output)

    def request_finished(self, request: Request, block_ids: list[int]) -> tuple[bool, None]:
        return self._scheduler.finish(request), None

    def reset_cache(self) -> bool:
        self._scheduler.reset()
        return True

    # In a worker. A block moves with all its layers at once, between steps, so CUDA graphs need no special mode.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._worker = WorkerHalf(self._vllm_config, self._kv_cache_config, kv_caches, self._settings, self._folder)

    def get_handshake_metadata(self) -> Greeting:
        return Greeting(self._worker.key_prefix)

    def handle_preemptions(self, kv_connector_metadata: Plan) -> None:
        self._worker.cancel_saves(kv_connector_metadata)

    def start_load_kv(self, forward_context: object, **_: Any) -> None:
        self._worker.start_loads(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request is not scheduled until its load has ended."""

    def save_kv_layer(self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: object, **_: Any) -> None:
        """Saves start after the last layer."""

    def wait_for_save(self) -> None:
        self._worker.start_saves(self._get_connector_metadata())

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        return self._worker.take_saved(), self._worker.take_loaded()

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_failed_blocks()
