"""The scheduler's half of the connector: decides which blocks each request loads and saves."""

import secrets
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from .._kv import digest
from ._adapters import Adapters
from ._lookups import Lookup, Lookups, block_names
from ._plan import Blocks, Plan
from ._settings import Settings

# A request that has just arrived would otherwise always sit out one step, even on a miss.
QUICK_ANSWER_SECONDS = 0.002


@dataclass
class _Progress:
    """A request since it arrived or was last preempted."""

    request: Request
    adapter: Future[str | None] | None
    is_shared: bool = True
    preemptions: int = 0
    lookup: Lookup | None = None
    first_offered_block: int = 0
    # A request whose load failed is offered to the connector again, and must then compute.
    has_loaded: bool = False
    # The blocks before this one are in the bucket, or on their way.
    next_to_save: int = 0
    has_saved: bool = False

    def is_waiting_for_adapter(self) -> bool:
        return self.adapter is not None and not self.adapter.done()

    def drop_lookup(self) -> None:
        if self.lookup is not None:
            self.lookup.is_wanted = False


def _must_compute(request: Request) -> bool:
    """As when the request asks for the probabilities of its prompt's tokens. vLLM 0.32 has the older name."""
    has_newer_name = hasattr(request, "skip_reading_external_kv")
    return bool(request.skip_reading_external_kv if has_newer_name else request.skip_reading_prefix_cache)


class SchedulerHalf:
    def __init__(self, config: VllmConfig, settings: Settings, key_prefixes: Sequence[str]) -> None:
        self._block_size: int = config.cache_config.block_size
        self._may_load: bool = config.kv_transfer_config.is_kv_consumer
        self._may_save: bool = config.kv_transfer_config.is_kv_producer
        self._lookups = Lookups(settings.connect(), key_prefixes, settings.lookup_wait_seconds)
        self._adapters = Adapters()
        self._requests: dict[str, _Progress] = {}
        self._plan = Plan()
        # Empty, and so the same in every engine, until the first reset.
        self._epoch = ""

    def add(self, request: Request) -> None:
        adapter = self._adapters.fingerprint(request.lora_request.lora_path) if request.lora_request else None
        self._requests[request.request_id] = progress = _Progress(request, adapter)
        self._look_up(progress)

    def loadable_tokens(self, request: Request, computed_tokens: int) -> int | None:
        """None while the answer is on its way."""
        progress = self._progress(request.request_id)
        # The last token is always computed, because its logits are needed.
        first, end = computed_tokens // self._block_size, (request.num_tokens - 1) // self._block_size
        if not self._may_load or _must_compute(request) or progress.has_loaded or first >= end:
            return 0
        if progress.is_waiting_for_adapter():
            return None
        lookup = self._look_up(progress)
        if lookup is None:
            return 0
        if not lookup.answered.wait(max(lookup.started + QUICK_ANSWER_SECONDS - time.monotonic(), 0)):
            return 0 if self._lookups.is_stalled() else None
        progress.first_offered_block = first
        return min(lookup.run_from(first), end - first) * self._block_size

    def allocated(self, request: Request, block_ids: list[int], tokens_to_load: int) -> None:
        progress = self._progress(request.request_id)
        if progress.lookup is not None:
            progress.next_to_save = max(progress.next_to_save, progress.lookup.run_from(0))
            progress.drop_lookup()
        if tokens_to_load:
            assert progress.lookup is not None
            first = progress.first_offered_block
            span = slice(first, first - (-tokens_to_load // self._block_size))
            names = block_names(progress.lookup.scope, request.block_hashes[span])
            self._plan.loads[request.request_id] = Blocks(names, block_ids[span])
            progress.has_loaded = True

    def plan(self, step: SchedulerOutput) -> Plan:
        plan, self._plan = self._plan, Plan()
        plan.preempted = set(step.preempted_req_ids or ())
        # A save holds its request's blocks, which a cluster that does not answer would only keep from others.
        if self._may_save and not self._lookups.is_stalled():
            for request_id, scheduled_tokens in step.num_scheduled_tokens.items():
                if blocks := self._completed_blocks(self._progress(request_id), scheduled_tokens, step):
                    plan.saves[request_id] = blocks
        return plan

    def finish(self, request: Request) -> bool:
        """Returns whether the request must keep its blocks until the workers let them go."""
        if request.request_id not in self._requests:
            return False
        progress = self._progress(request.request_id)
        del self._requests[request.request_id]
        progress.drop_lookup()
        if progress.has_saved:
            self._plan.finished.add(request.request_id)
        return progress.has_saved

    def reset(self) -> None:
        """Other engines still use the bucket's blocks, so this one moves to names of its own."""
        self._epoch = secrets.token_hex()
        for progress in self._requests.values():
            progress.is_shared = False

    def close(self) -> None:
        self._lookups.close()
        self._adapters.close()

    def _progress(self, request_id: str) -> _Progress:
        progress = self._requests[request_id]
        request = progress.request
        if progress.preemptions != request.num_preemptions:
            progress = _Progress(request, progress.adapter, progress.is_shared, request.num_preemptions)
            self._requests[request_id] = progress
        return progress

    def _scope(self, progress: _Progress) -> str | None:
        """What a block's name must add to vLLM's hash of the tokens, salt, media and adapter's name.

        None if the request cannot use the bucket, or cannot yet.
        """
        if not progress.is_shared or progress.is_waiting_for_adapter():
            return None
        adapter = progress.adapter.result() if progress.adapter else ""
        if adapter is None:
            return None
        if not adapter and not self._epoch:
            return ""
        return f"{digest(adapter, self._epoch)}-"

    def _look_up(self, progress: _Progress) -> Lookup | None:
        scope = self._scope(progress)
        if scope is None:
            return None
        if progress.lookup is None:
            progress.lookup = self._lookups.start(scope, list(progress.request.block_hashes))
        return progress.lookup

    def _completed_blocks(self, progress: _Progress, scheduled_tokens: int, step: SchedulerOutput) -> Blocks | None:
        """Those that are not saved yet, and will be full after this step."""
        request = progress.request
        # A block that is computed again, as after a failed load, is likely to be missing.
        first = progress.next_to_save = min(progress.next_to_save, request.num_computed_tokens // self._block_size)
        # Only tokens that are certain have hashes, which leaves out drafts and those that are still being sampled.
        end = min((request.num_computed_tokens + scheduled_tokens) // self._block_size, len(request.block_hashes))
        if first >= end or (scope := self._scope(progress)) is None:
            return None
        (block_ids,) = step.kv_connector_block_state.get_block_ids(request.request_id)
        progress.next_to_save, progress.has_saved = end, True
        return Blocks(block_names(scope, request.block_hashes[first:end]), block_ids[first:end])
