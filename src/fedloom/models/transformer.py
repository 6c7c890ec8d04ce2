"""Gives Hugging Face models the form that the training loop knows: one tensor in, one tensor out."""

import copy
import inspect
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from fedloom.models import hub
from fedloom.models.kernels import quick_attention, quicken_linear_layers

PADDING = -1
SECOND_TEXT = 1 << 30  # added to the ids of a pair's second text


class Adapter(nn.Module):
    """`model` is the library's own. `companion` is its tokenizer or image processor."""

    def __init__(self, model: Any, companion: Any, restored: dict[str, Any]) -> None:
        """`restored` are the settings that were changed for training only."""
        super().__init__()
        self.model, self._restored = model, restored
        self._companion = lambda: companion  # so that copies of the module share it
        self._takes = set(inspect.signature(self.plain.forward).parameters)
        quicken_linear_layers(self)

    @property
    def plain(self) -> Any:
        return self.model.get_base_model() if self.has_lora else self.model

    @property
    def has_lora(self) -> bool:
        return hasattr(self.model, "merge_and_unload")

    def save(self, folder: Path) -> None:
        """As `from_pretrained` reads it, with LoRA merged in."""
        # Merging writes to the weights; else the copy can share them.
        model = copy.deepcopy(self.model, {} if self.has_lora else {id(own): own for own in self.parameters()})
        model = model.merge_and_unload() if self.has_lora else model
        model.config.update(self._restored)
        with hub.quietly():
            model.save_pretrained(folder)
            self._companion().save_pretrained(folder)


class TextAdapter(Adapter):
    """Takes ids that are padded on the right."""

    def forward(self, ids: Tensor, targets: Tensor | None = None) -> Tensor:
        arguments = self._arguments(ids) | ({"use_cache": False} if "use_cache" in self._takes else {})
        if targets is not None:  # given labels, a model would also compute a loss that nobody reads
            shift = getattr(self.plain, "prepare_decoder_input_ids_from_labels", None)
            arguments |= {"decoder_input_ids": shift(labels=targets)} if shift else {"labels": targets}
        with quick_attention():
            result = self.model(**arguments)
        if "start_logits" not in result:
            return result.logits
        logits = torch.stack([result.start_logits, result.end_logits], 2)
        return logits.masked_fill((ids == PADDING)[..., None], -1e4)

    def generate(self, ids: Tensor) -> Tensor:
        with hub.quietly():
            return self.model.generate(**self._arguments(ids))

    def word_table(self) -> nn.Module:
        return self.plain.get_input_embeddings()

    def _arguments(self, ids: Tensor) -> dict[str, Any]:
        is_real = ids != PADDING
        arguments = {
            "input_ids": torch.where(is_real, ids % SECOND_TEXT, self.plain.config.pad_token_id),
            "attention_mask": is_real.long(),
        }
        is_second = ids >= SECOND_TEXT
        return arguments | (
            {"token_type_ids": is_second.long()} if "token_type_ids" in self._takes and is_second.any() else {}
        )


class ImageAdapter(Adapter):
    """Takes pixels from 0 to 1, at any size."""

    def forward(self, images: Tensor) -> Tensor:
        processor = self._companion()
        size = processor.size["height"], processor.size["width"]
        if images.shape[2:] != size:
            images = functional.interpolate(images, size, mode="bilinear", antialias=images.shape[2] > size[0])
        mean, std = images.new_tensor([processor.image_mean, processor.image_std]).view(2, -1, 1, 1)
        with quick_attention():
            return self.model(pixel_values=(images - mean) / std).logits

    def train(self, mode: bool = True) -> Self:
        """BatchNorm keeps its pretrained statistics: those of one client's few classes would mislead."""
        super().train(mode)
        for layer in self.modules():
            if isinstance(layer, _BatchNorm):
                layer.eval()
        return self
