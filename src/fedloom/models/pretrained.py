"""Any Hugging Face model that fits the task, with the head that the task needs."""

import re
from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator
from torch import nn

from fedloom.errors import FedloomError
from fedloom.job.schema import Count, Fraction
from fedloom.job.settings import JobError
from fedloom.models import hub
from fedloom.models.architecture import Architecture, Need
from fedloom.models.kernels import expect_many_shapes
from fedloom.models.transformer import Adapter, ImageAdapter, TextAdapter
from fedloom.models.tuning import Lora, freeze

# For each task: the end of the library's class name, and a model that fits.
_HEADS = {
    "text-classification": ("SequenceClassification", "distilbert/distilbert-base-uncased"),
    "sequence-tagging": ("TokenClassification", "distilbert/distilbert-base-uncased"),
    "question-answering": ("QuestionAnswering", "distilbert/distilbert-base-uncased"),
    "seq2seq": ("Seq2SeqLM", "google-t5/t5-small"),
    "language-modeling": ("CausalLM", "distilbert/distilgpt2"),
    "image-classification": ("ImageClassification", "microsoft/resnet-50"),
}
_MULTILINGUAL = "google-bert/bert-base-multilingual-cased"
DEFAULT_NAMES = {hub.PREFIX + name for name in (_MULTILINGUAL, *(name for _, name in _HEADS.values()))}
_DROPOUT = re.compile(r"dropout(_prob|_rate)?$|pdrop$")


def _listed(value: Any) -> Any:
    """Also as FedNLP writes it: "e,0,1"."""
    items = [item.strip() for item in value.split(",")] if isinstance(value, str) else value
    if not isinstance(items, list):
        return [items]
    return ["embeddings" if item == "e" else int(item) if str(item).isdecimal() else item for item in items]


class Pretrained(Architecture):
    lora: Lora | None = None
    freeze: Annotated[list[str | int], BeforeValidator(_listed)] | None = None
    head: Literal["fixed", "fitted", "random"] | None = None
    dropout: Fraction | None = None
    image_size: Count | None = None
    trust_remote_code: bool = False

    def build_for(self, name: str, need: Need) -> Adapter:
        config = fitting_config(name, need.task, self.trust_remote_code)
        rates = {key: rate for key, rate in config.to_dict().items() if _DROPOUT.search(key) and rate}
        restored = {} if self.dropout is None else {key: rate for key, rate in rates.items() if type(rate) is float}
        # Dropping attention weights costs much, and adds little.
        config.update({key: 0.0 if "att" in key else self.dropout for key in restored})
        if need.outputs and need.task != "question-answering":
            labels = need.labels or [str(number) for number in range(need.outputs)]
            config.update({"id2label": dict(enumerate(labels)), "label2id": {n: i for i, n in enumerate(labels)}})
        if tokenizer := need.tokenizer:
            config.pad_token_id = tokenizer.pad_token_id
        model, report = hub.open_part(
            f"AutoModelFor{_HEADS[need.task][0]}",
            name,
            self.trust_remote_code,
            config=config,
            dtype=torch.float32,  # small updates would vanish in a checkpoint's own bf16
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        fresh = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
        if 2 * len(fresh) > len(model.state_dict()) * (not need.is_trained):
            raise FedloomError(f"{name} holds too few of the weights that its config.json describes. Check its files.")
        for tensor in model.parameters():  # they may be views of the file, which someone could replace
            tensor.data = tensor.data.clone()
        if need.generation:
            model.generation_config.update(min_length=0, max_length=None, do_sample=False, **need.generation)
        head = [n for n, _ in model.named_parameters() if n in fresh or (need.outputs and _is_outside(model, n))]
        model = self.lora.applied(model, head) if self.lora else model
        freeze(model, self.freeze or [])
        if need.task == "image-classification":
            return ImageAdapter(model, self._processor(name, config, need), restored).train()
        return TextAdapter(model, tokenizer, restored).train()

    def _processor(self, name: str, config: Any, need: Need) -> Any:
        """One that plainly resizes and scales, as training does."""
        if len(need.shape) != 3 or need.shape[0] not in (1, getattr(config, "num_channels", 3)):
            raise JobError(f"{name} reads grey or colour images, but a row has shape {need.shape}.")
        stored = hub.image_settings(name)
        size = stored.get("crop_size") or stored.get("size") or 224
        side = size if isinstance(size, int) else size.get("height") or size["shortest_edge"]
        if self.image_size not in (None, side) and hasattr(config, "patch_size"):
            raise JobError(f"{name} cuts images of {side} pixels into patches. Remove model.image_size.")
        with hub.quietly():
            return hub.library().ViTImageProcessor(
                size=dict.fromkeys(("height", "width"), self.image_size or side),
                image_mean=stored.get("image_mean", [0.5] * 3),
                image_std=stored.get("image_std", [0.5] * 3),
            )


def fitting_config(name: str, task: str, trust_code: bool) -> Any:
    if task not in _HEADS:
        raise JobError(f'{name} reads text or images, but the task is {task}. Set data.task, or use "mlp".')
    head, example = _HEADS[task]
    config, library = hub.open_part("AutoConfig", name, trust_code), hub.library()
    fits = type(config) in getattr(library, f"AutoModelFor{head}")._model_mapping
    fits |= f"AutoModelFor{head}" in getattr(config, "auto_map", {})
    if task == "language-modeling":  # such a model would see the word that it is to predict
        looks_ahead = type(config) in library.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
        fits &= not (looks_ahead or config.is_encoder_decoder)
    if not fits:
        raise JobError(f"{name} is a {config.model_type} model, which cannot do {task}. Use one like hf:{example}.")
    return config


def open_tokenizer(name: str, task: str, trust_code: bool) -> Any:
    expect_many_shapes()
    options = {"add_prefix_space": True} if task == "sequence-tagging" else {}  # or a word would read as a suffix
    tokenizer = hub.open_part("AutoTokenizer", name, trust_code, **options)
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise FedloomError(f"{name} has no tokenizer. Save one beside the model with save_pretrained.")
    if task == "question-answering" and not tokenizer.is_fast:
        raise FedloomError(
            f"The tokenizer of {name} gives no offsets, so answers cannot be located. Use another model."
        )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token
    return tokenizer


def default_name(task: str, is_foreign: bool) -> str:
    if task == "language-modeling":
        return "lstm"
    if is_foreign and task == "seq2seq":
        raise JobError("the texts are not English, which the default model needs. Set model.name to an hf: model.")
    return hub.PREFIX + (_MULTILINGUAL if is_foreign else _HEADS[task][1])


def _is_outside(model: nn.Module, parameter: str) -> bool:
    return not parameter.startswith(f"{model.base_model_prefix}.")
