"""Lets vLLM take a headrace:// URL for a model or a tokenizer.

vLLM has no hook for new kinds of URL, so this wraps the three places where it makes an exception for s3://.
"""

from pathlib import Path

from vllm import envs
from vllm.config import LoadConfig, ModelConfig
from vllm.engine import arg_utils

from .._errors import InvalidError
from ._loader import LOAD_FORMAT
from ._stored_model import SCHEME, StoredModel, is_url


def accept_urls() -> None:
    is_cloud_storage = arg_utils.is_cloud_storage
    pull = ModelConfig.maybe_pull_model_tokenizer_for_runai
    create_load_config = arg_utils.EngineArgs.create_load_config

    def pull_or_mirror(config: ModelConfig, model: str, tokenizer: str) -> None:
        pull(config, model, tokenizer)
        if is_url(model):
            config.model, config.model_weights = _mirror(model), model
        if is_url(tokenizer):
            config.tokenizer = config.model if tokenizer == model else _mirror(tokenizer)

    def create_checked_load_config(arguments: arg_utils.EngineArgs) -> LoadConfig:
        arguments.load_format = _load_format(arguments)
        return create_load_config(arguments)

    # This one keeps vLLM from looking for the URL on the Hugging Face Hub.
    arg_utils.is_cloud_storage = lambda name: is_url(name) or is_cloud_storage(name)
    ModelConfig.maybe_pull_model_tokenizer_for_runai = pull_or_mirror
    arg_utils.EngineArgs.create_load_config = create_checked_load_config


def _mirror(url: str) -> str:
    with StoredModel(url) as stored:
        return str(stored.mirror(Path(envs.VLLM_CACHE_ROOT, "headrace")))


def _load_format(arguments: arg_utils.EngineArgs) -> object:
    draft = (arguments.speculative_config or {}).get("model")
    urls = [name for name in (arguments.model_weights, draft) if is_url(name)]
    asked = arguments.load_format
    if urls and asked not in ("auto", "dummy", LOAD_FORMAT):
        raise InvalidError(f"--load-format {asked} cannot read {urls[0]}; use --load-format {LOAD_FORMAT}")
    if not urls and asked == LOAD_FORMAT:
        raise InvalidError(f"--load-format {asked} needs a model at {SCHEME}BUCKET/FOLDER, not {arguments.model}")
    return LOAD_FORMAT if urls and asked == "auto" else asked
