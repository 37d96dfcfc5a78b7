"""Names all that a block's bytes depend on, apart from the request."""

import json
from collections.abc import Sequence
from pathlib import Path

import torch
import vllm
from vllm.config import VllmConfig

from .._errors import InvalidError
from .._kv import digest
from ._loader import LOAD_FORMAT
from ._pages import Pages
from ._stored_model import is_url

# Raise it when the bytes under a key change their meaning.
FORMAT_VERSION = 1
# Those that load just what the repository's commit holds.
HUB_LOAD_FORMATS = ("auto", "hf", "safetensors", "mistral", "fastsafetensors", "instanttensor", LOAD_FORMAT)
# With these, a config names further repositories that weights come from.
OTHER_REPOSITORIES = ("text_model_id", "audio_model_id")
MODEL_SETTINGS = ("dtype", "quantization", "quantization_config", "model_impl", "convert_type", "max_model_len")
CACHE_SETTINGS = ("block_size", "cache_dtype", "kv_cache_dtype_skip_layers", "sliding_window")
MULTIMODAL_SETTINGS = ("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate", "video_pruning_method")


def weights_folder(config: VllmConfig, namespace: str | None) -> str:
    """The start of every key. It names the weights, so that an operator can remove one model's blocks."""
    model, load_format = config.model_config, config.load_config.load_format
    folder = f"vllm/{namespace}/" if namespace else "vllm/"
    if not any(getattr(model.hf_config, name, None) for name in OTHER_REPOSITORIES):
        if load_format == LOAD_FORMAT and is_url(model.model_weights):
            # The mirror is named by the files' checksums, and the loader has held the weights to that.
            return f"{folder}{Path(model.model).name}/"
        # Only a revision that vLLM has resolved at the Hub has this attribute.
        if load_format in HUB_LOAD_FORMATS and (commit := getattr(model.revision, "resolved", None)):
            return f"{folder}{commit}/"
    name = model.model_weights or model.model
    if namespace is None:
        raise InvalidError(
            f"HeadraceConnector cannot tell which weights {name} holds, and other weights' blocks would give wrong "
            'tokens; serve the model from a headrace:// URL, or set "namespace" in kv_connector_extra_config and '
            "change it whenever the weights change"
        )
    return f"{folder}{digest(name, load_format)}/"


def key_prefix(config: VllmConfig, folder: str, layers: Sequence[str], pages: Pages, shard: int) -> str:
    """For the blocks of one tensor-parallel shard. `layers` tells the stages of a pipeline apart."""
    model, draft = config.model_config, config.speculative_config
    modules = config.compilation_config.static_forward_context
    facts = {
        "versions": [FORMAT_VERSION, vllm.__version__],
        "config": _without_paths(model.hf_config.to_dict()),
        "model": [getattr(model, name) for name in MODEL_SETTINGS],
        "cache": [getattr(config.cache_config, name) for name in CACHE_SETTINGS],
        "multimodal": [getattr(model.multimodal_config, name, None) for name in MULTIMODAL_SETTINGS],
        # A draft model's own KV decides only how many of its tokens are accepted, so its name is enough.
        "draft": draft and [draft.method, draft.model],
        "shard": [shard, config.parallel_config.tensor_parallel_size],
        "layers": list(layers),
        "layout": pages.layout,
        # Kernels arrange the inside of a page in their own ways, and are chosen by the hardware.
        "kernels": sorted({modules[name].get_attn_backend().__name__ for name in layers if name in modules}),
        "hardware": _hardware(pages.device),
    }
    return f"{folder}{digest(json.dumps(facts, sort_keys=True, default=str))}/"


def _without_paths(value: object) -> object:
    if not isinstance(value, dict):
        return value
    return {str(name): _without_paths(inner) for name, inner in value.items() if name != "_name_or_path"}


def _hardware(device: torch.device) -> list[object]:
    if device.type == "cuda":
        return ["cuda", *torch.cuda.get_device_capability(device)]
    return [torch.backends.cpu.get_cpu_capability(), torch.cpu.get_capabilities().get("amx_tile")]
