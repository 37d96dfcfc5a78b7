"""A model with Llama's shapes and random weights, as a sharded folder, and the loaders that read it."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from processes import BenchmarkError
from rounds import Figures, timed

State = dict[str, torch.Tensor]
LAYERS_PER_SHARD = 4
VOCABULARY = 32_000


@dataclass(frozen=True)
class Model:
    folder: Path
    size: int
    # Of each tensor's first and last row, which any loader must bring.
    samples: dict[str, torch.Tensor]

    def files(self) -> list[Path]:
        return sorted(self.folder.glob("*.safetensors"))

    def leave_page_cache(self) -> None:
        for path in self.files():
            with path.open("rb") as file:
                os.fdatasync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def time(self, load: Callable[[], State], select: Callable[[str, Any], Any] = lambda *_: ...) -> Figures:
        """The rate is of the whole model's bytes, whatever part of it `load` brings."""
        state: State = {}

        def load_and_wait() -> None:
            state.update(load())
            if torch.cuda.is_available():
                torch.cuda.synchronize()

        figures = timed(self.size, load_and_wait)
        for name, sample in self.samples.items():
            if not torch.equal(state[name][[0, -1]].cpu(), sample[select(name, state[name].shape)]):
                raise BenchmarkError(f"{name} was not loaded as it was saved")
        return figures


def make_model(folder: Path, hidden: int, layers: int, device: str) -> Model:
    wide = hidden * 7 // 2
    shapes = {"q_proj": (hidden, hidden), "k_proj": (hidden // 4, hidden), "v_proj": (hidden // 4, hidden)}
    shapes |= {"o_proj": (hidden, hidden), "gate_proj": (wide, hidden), "up_proj": (wide, hidden)}
    layer: dict[str, tuple[int, ...]] = {**shapes, "down_proj": (hidden, wide), "norm": (hidden,)}
    shards: list[dict[str, tuple[int, ...]]] = [{"embed_tokens.weight": (VOCABULARY, hidden)}]
    for first in range(0, layers, LAYERS_PER_SHARD):
        numbers = range(first, min(first + LAYERS_PER_SHARD, layers))
        shards.append({f"layers.{number}.{name}.weight": shape for number in numbers for name, shape in layer.items()})
    folder.mkdir()
    size = 0
    samples: dict[str, Any] = {}
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        state = {name: torch.rand(shape, dtype=torch.bfloat16, device=device).cpu() for name, shape in shard.items()}
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        safetensors.torch.save_file(state, folder / file)
        size += sum(tensor.nbytes for tensor in state.values())
        samples |= {name: tensor[[0, -1]] for name, tensor in state.items()}
        files |= dict.fromkeys(state, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return Model(folder, size, samples)


def columns(model: Model, parts: int) -> Callable[[str, Any], Any]:
    """Selects the second of so many parts of each matrix's columns, as a rank of a row-parallel layer does."""

    def select(name: str, shape: Any) -> Any:
        width = model.samples[name].shape[-1] // parts
        return (slice(None), slice(width, 2 * width)) if len(shape) == 2 else ...

    return select
