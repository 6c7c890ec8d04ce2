"""Chooses which of a pretrained model's weights train: frozen layers and LoRA."""

import warnings
from collections.abc import Sequence
from typing import Any, Literal

from torch import nn

from fedloom.errors import missing_extra, suggest
from fedloom.job.schema import Count, Names, Positive
from fedloom.job.settings import JobError, Settings


class Lora(Settings):
    """W = W0 + (alpha / rank) B A. The mean of the clients' B A is not the mean B times the mean A.

    So `exact` keeps one frozen A for all and trains B alone (FFA-LoRA, Sun et al. 2024). W is then linear in what is
    sent, and stays exact under any server optimiser, clipping and masking.
    """

    rank: Count = 8
    alpha: Positive | None = None
    targets: Names | None = None
    average: Literal["exact", "naive"] = "exact"

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha else 2.0

    def applied(self, model: nn.Module, head: Sequence[str]) -> Any:
        """The parameters named in `head` train in full."""
        with missing_extra("nlp", "LoRA"):
            import peft
        layers = {
            name: layer
            for block in blocks(model)
            for name, layer in model.get_submodule(block).named_modules(prefix=block)
            if isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D" or _is_plain_convolution(layer)
        }
        endings = sorted({name.rpartition(".")[2] for name in layers})
        for target in self.targets or []:
            if not any(name.endswith(f".{target}") for name in layers):
                raise JobError(f"model.lora.targets: no layer is named {target!r}. {suggest(target, endings, 'names')}")
        chosen = [name for name in layers if name.endswith(tuple(f".{own}" for own in self.targets or endings))]
        kept = [model.get_parameter(name) for name in head]
        config = peft.LoraConfig(
            r=self.rank,
            lora_alpha=self.scale * self.rank,
            target_modules=chosen,
            fan_in_fan_out=any(type(layers[name]).__name__ == "Conv1D" for name in chosen),
        )
        with warnings.catch_warnings(action="ignore"):  # of tied embeddings, which are never targets here
            wrapped = peft.get_peft_model(model, config)
        for tensor in kept:
            tensor.requires_grad_()
        for name, tensor in wrapped.named_parameters():
            if ".lora_A." in name and self.average == "exact":
                tensor.requires_grad_(False)
        return wrapped


def blocks(model: nn.Module) -> list[str]:
    """The names of the repeated blocks, from the input on. A decoder's follow the encoder's."""
    lists = [name for name, layer in model.named_modules() if isinstance(layer, nn.ModuleList)]
    outer = [name for name in lists if not any(name.startswith(f"{other}.") for other in lists)]
    return [f"{name}.{index}" for name in outer for index, _ in model.get_submodule(name).named_children()]


def freeze(model: nn.Module, parts: Sequence[str | int]) -> None:
    """Each part is "embeddings", a block's number, or a part of parameters' names."""
    numbered, parameters = blocks(model), dict(model.named_parameters())
    for part in parts:
        if isinstance(part, int) and not 0 <= part < len(numbered):
            raise JobError(f"model.freeze names block {part}, but the blocks are 0 to {len(numbered) - 1}.")
        if part == "embeddings":
            chosen = [
                tensor
                for name, layer in model.named_modules()
                if (isinstance(layer, nn.Embedding) or name.endswith(("embeddings", "embedder")))
                and not name.startswith(tuple(numbered))
                for tensor in layer.parameters()
            ]
        else:
            piece = numbered[part] if isinstance(part, int) else part
            chosen = [tensor for name, tensor in parameters.items() if f".{piece}." in f".{name}."]
        if not chosen:
            pieces = {piece for name in parameters for piece in name.split(".") if not piece.isdecimal()}
            raise JobError(f"model.freeze: no weight is named {part!r}. {suggest(str(part), sorted(pieces), 'names')}")
        for tensor in chosen:
            tensor.requires_grad_(False)


def _is_plain_convolution(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Conv2d) and layer.groups == 1
