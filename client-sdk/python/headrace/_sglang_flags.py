"""The flags of an SGLang engine that change the bytes of its pages."""

import operator
import os

from sglang.srt.runtime_context import get_context

from ._kv import digest

# By the group in which SGLang keeps them. They choose the weights, what is computed from them, or how a kernel lays
# it out. Flags that only change speed or capacity are left out, so that such engines still share their pages.
FLAGS = {
    "model": (
        *("model_path", "revision", "model_checksum", "model_impl", "json_model_override_args", "context_length"),
        *("is_embedding", "training_free_loop", "inkling2_loop_num_passes", "inkling2_loop_share_cache"),
        *("dtype", "kv_cache_dtype", "indexer_kv_cache_dtype", "qsa_indexer_dtype"),
        *("quantization", "quantization_param_path", "quantize_and_serve", "rl_quant_profile"),
        *("modelopt_quant", "modelopt_checkpoint_restore_path"),
    ),
    "serving": ("weight_version",),
    "spec": (
        *("speculative_algorithm", "enable_multi_layer_eagle", "uno_lora_path"),
        *("speculative_draft_model_path", "speculative_draft_model_revision", "speculative_draft_model_quantization"),
        *("speculative_draft_kv_cache_dtype", "speculative_draft_attention_backend"),
        *("speculative_draft_window_size", "speculative_draft_sink_size", "speculative_dflash_draft_kv_ring"),
    ),
    "memory": ("enable_page_major_kv_layout", "enable_unified_memory"),
    "exec": (
        *("kernel.attention_backend", "kernel.prefill_attention_backend", "kernel.decode_attention_backend"),
        *("kernel.dsa_prefill_backend", "kernel.dsa_decode_backend", "kernel.dsv4_attn_backend"),
        *("kernel.enable_fp4_indexer", "kernel.enable_dsa_fp4_indexer", "kernel.enable_deepseek_v4_fp4_indexer"),
        *("mamba.mamba_backend", "mamba.mamba_ssm_dtype", "mamba.enable_int8_mamba_checkpoint"),
        *("mamba.linear_attn_backend", "mamba.linear_attn_prefill_backend", "mamba.linear_attn_decode_backend"),
        *("features.enable_encoder_swa_bounded_replay", "features.enable_decoder_swa_bounded_replay"),
        *("dllm.dllm_algorithm", "dllm.dllm_algorithm_config"),
        *("deterministic.enable_deterministic_inference", "deterministic.rl_on_policy_target"),
    ),
}


def engine_digest() -> str:
    """Stands for the flags of this process as they are now."""
    group = get_context().config_bag
    values = [_flag(group(name), flag) for name, flags in FLAGS.items() for flag in flags]
    # Every other load format gives the same weights, but this one makes them up.
    are_random = [group("model").load_format == "dummy", group("spec").speculative_draft_load_format == "dummy"]
    return digest(values, are_random, os.environ.get("SGLANG_PP_LAYER_PARTITION"))


def _flag(group: object, name: str) -> object:
    try:
        return operator.attrgetter(name)(group)
    except AttributeError:
        # Another release of SGLang may lack a flag, which then changes nothing.
        return None
