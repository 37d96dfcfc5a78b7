"""`--load-format headrace`: streams a model's weights from a bucket to the worker's device."""

import contextlib
import copy
import time
from collections.abc import Iterator
from pathlib import Path
from types import EllipsisType
from typing import Any

import torch
from vllm import envs
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight
from vllm.platforms import current_platform

from .._errors import GoneError, InvalidError
from ..weights import Checkpoint
from ._stored_model import StoredModel, is_url

LOAD_FORMAT = "headrace"

Weights = Iterator[tuple[str, torch.Tensor]]


class HeadraceModelLoader(DefaultModelLoader):
    """vLLM's own loader chooses the files, in the mirror, and checks that no weight is missing. This one reads them.

    Weights that are not at a headrace:// URL, such as those of a draft model, are left to it altogether.
    """

    def __init__(self, load_config: LoadConfig) -> None:
        load_config = copy.copy(load_config)
        load_config.load_format = "auto"
        super().__init__(load_config)
        # By the path of the mirror, which is all that a source of weights names.
        self._urls: dict[str, str] = {}
        self._is_starting = False

    def load_model(self, vllm_config: VllmConfig, model_config: ModelConfig, **options: Any) -> torch.nn.Module:
        if is_url(model_config.model_weights):
            # A worker on another host has no mirror yet, and building a model may read it.
            with self._open(model_config.model_weights, model_config.model) as stored:
                stored.mirror(Path(model_config.model).parent)
        self._is_starting = True
        try:
            return super().load_model(vllm_config, model_config, **options)
        finally:
            self._is_starting = False

    def get_all_weights(self, model_config: ModelConfig, model: torch.nn.Module) -> Weights:
        if is_url(model_config.model_weights):
            self._urls[model_config.model] = model_config.model_weights
        yield from super().get_all_weights(model_config, model)

    def _get_weights_iterator(self, source: DefaultModelLoader.Source) -> Weights:
        url = self._urls.get(source.model_or_path, source.model_or_path)
        if not is_url(url):
            yield from super()._get_weights_iterator(source)
            return
        # vLLM logs the time since then.
        self.counter_before_loading_weights: float = self.counter_before_loading_weights or time.perf_counter()

        def select(name: str, _shape: object) -> EllipsisType | None:
            is_unused = source.is_unused_weight is not None and source.is_unused_weight(name)
            return None if is_unused or should_skip_weight(name, self.local_expert_ids) else ...

        device = torch.device("cuda", torch.cuda.current_device()) if current_platform.is_cuda() else "cpu"
        # A later reload takes whatever the bucket holds by then.
        with self._open(url, source.model_or_path if self._is_starting else None) as stored:
            for name in self._choose_files(stored, source):
                checkpoint = Checkpoint(stored.bucket, stored.prefix + name)
                stored.check_unchanged(name, checkpoint.files[stored.prefix + name])
                for weight, tensor in checkpoint.iterate(device=device, select=select):
                    yield source.prefix + weight, tensor

    @contextlib.contextmanager
    def _open(self, url: str, mirror: str | None) -> Iterator[StoredModel]:
        """Every rank must load the version that the engine took its config from, and that names its KV blocks."""
        with StoredModel(url) as stored:
            if mirror is not None and stored.fingerprint != Path(mirror).name:
                raise GoneError(f"a file of {url} was changed or evicted while the engine was starting; start again")
            yield stored

    def _choose_files(self, stored: StoredModel, source: DefaultModelLoader.Source) -> list[str]:
        mirror = stored.mirror(Path(envs.VLLM_CACHE_ROOT, "headrace"))
        try:
            _, paths, _, index = self._prepare_weights(
                str(mirror), source.subfolder, None, False, source.allow_patterns_overrides
            )
        except RuntimeError as error:
            raise InvalidError(f"{stored.url} lacks the model's weights as .safetensors files; store them") from error
        if not source.allow_patterns_overrides:
            # vLLM takes the shards that are there, and may not notice that one was evicted. Opening the whole does.
            folder = f"{source.subfolder}/" if source.subfolder else ""
            Checkpoint(stored.bucket, stored.prefix + folder + (index if folder + index in stored.files else ""))
        return sorted(str(Path(path).relative_to(mirror)) for path in paths)
