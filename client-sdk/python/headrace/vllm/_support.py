"""Refuses, at start, an engine for which a shared block could give a wrong token."""

from collections.abc import Iterator

from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.prefill_prefix_lm_attention import PrefillPrefixLMAttention
from vllm.v1.kv_cache_interface import KVCacheConfig

from .._errors import InvalidError

# By name and not by `isinstance`, because their subclasses give up blocks or hold something other than KV.
PLAIN_SPECS = {"AttentionSpec", "FullAttentionSpec", "MLAAttentionSpec"}
PLAIN_MANAGER = "FullAttentionManager"


def check_supported(config: VllmConfig, kv_cache: KVCacheConfig) -> None:
    for what, remedy in (*_model_obstacles(config, kv_cache), *_setting_obstacles(config, kv_cache)):
        raise InvalidError(f"HeadraceConnector cannot serve {what}; {remedy}")


def _model_obstacles(config: VllmConfig, kv_cache: KVCacheConfig) -> Iterator[tuple[str, str]]:
    remedy = "start this model without --kv-transfer-config"
    model, groups = config.model_config, kv_cache.kv_cache_groups
    if len(groups) != 1:
        yield f"a model with {len(groups)} kinds of KV cache", remedy
    if others := {kind for group in groups for kind in _kinds(group)} - {*PLAIN_SPECS, PLAIN_MANAGER}:
        yield f"a model whose KV cache is not that of full attention ({', '.join(sorted(others))})", remedy
    layers = config.compilation_config.static_forward_context.values()
    sees_later_tokens = model.is_diffusion or any(isinstance(layer, PrefillPrefixLMAttention) for layer in layers)
    if sees_later_tokens or not model.is_prefix_caching_supported:
        yield "a model whose prefixes cannot be cached", remedy
    # vLLM 0.32 zeroes a preempted request's blocks before it lets a connector stop saving them.
    if kv_cache.needs_kv_cache_zeroing:
        yield "a KV cache with recurrent state or mixed precision", remedy


def _kinds(group: object) -> list[str]:
    # vLLM 0.36 names a group's manager. In 0.32 that follows from its spec, which may wrap one for each layer.
    owner = getattr(group, "kv_cache_spec", group)
    specs = owner.kv_cache_specs.values() if hasattr(owner, "kv_cache_specs") else [owner]
    managers = [group.manager_config.manager_cls] if hasattr(group, "manager_config") else []
    return [kind.__name__ for kind in (*map(type, specs), *managers)]


def _setting_obstacles(config: VllmConfig, kv_cache: KVCacheConfig) -> Iterator[tuple[str, str]]:
    parallel, cache, multimodal = config.parallel_config, config.cache_config, config.model_config.multimodal_config
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        yield "context parallelism", "use tensor or pipeline parallelism"
    # Each rank then has a scheduler, and they must all decide alike.
    if parallel.distributed_executor_backend == "external_launcher":
        yield "the external launcher", "use another --distributed-executor-backend"
    if config.weight_transfer_config is not None:
        yield "weights that change while the engine runs", "leave out --weight-transfer-config"
    if config.model_config.enable_sleep_mode:
        yield "an engine whose KV cache may be unmapped during a save", "leave out --enable-sleep-mode"
    if not cache.prefix_caching_hash_algo.startswith("sha256"):
        yield f"blocks that are named by {cache.prefix_caching_hash_algo}", "use --prefix-caching-hash-algo sha256"
    if kv_cache.hash_block_size not in (None, cache.block_size):
        yield "prefixes that end inside a block", "leave out --prefix-match-unit"
    # vLLM then numbers images and sounds, and does not hash them.
    if multimodal is not None and multimodal.mm_processor_cache_gb == 0 and not cache.enable_prefix_caching:
        yield "multimodal inputs that have no hashes", "use --enable-prefix-caching"
