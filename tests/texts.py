"""Made-up texts with a rule to learn, and small untrained Transformers in folders."""

import functools
import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch

SMALL_BERT = "hf:google/bert_uncased_L-2_H-128_A-2"
FILLERS = ["the", "we", "saw", "near", "today", "and", "very", "old", "then", "some"]
TOPICS = {"food": ["bread", "soup", "rice"], "sport": ["goal", "race", "team"], "sky": ["moon", "star", "cloud"]}
PEOPLE, PLACES = ["ada", "bo", "cy"], ["oslo", "rome", "lima"]
WORDS = [*FILLERS, *(word for own in TOPICS.values() for word in own), *PEOPLE, *PLACES, "who", "where", "bay"]
_FOLDER = tempfile.TemporaryDirectory(prefix="models")


def _filler(rng, most=6):
    return rng.choice(FILLERS, rng.integers(1, most)).tolist()


def labelled(rows=180, seed=0):
    rng = np.random.default_rng(seed)
    labels = [list(TOPICS)[row % 3] for row in range(rows)]
    texts = [" ".join([*_filler(rng), rng.choice(TOPICS[label]), *_filler(rng)]) for label in labels]
    return pd.DataFrame({"text": texts, "label": labels})


def tagged(rows=120, seed=0):
    rng, sentences = np.random.default_rng(seed), []
    for _ in range(rows):
        parts = [
            [(word, "O") for word in _filler(rng)],
            [(str(rng.choice(PEOPLE)), "B-person")],
            [(word, "O") for word in _filler(rng)],
            [(str(rng.choice(PLACES)), "B-place"), ("bay", "I-place")][: rng.integers(1, 3)],
        ]
        sentences.append([pair for part in parts for pair in part])
    return sentences


def write_conll(path, sentences):
    path.write_text("\n".join("".join(f"{word}\t{tag}\n" for word, tag in own) for own in sentences))
    return path


def write_squad(path, rows=120, seed=0, filler=6, unanswered=0):
    """The answer is the context's one place. Each `unanswered`-th context has none."""
    rng, paragraphs = np.random.default_rng(seed), []
    for row in range(rows):
        before, place = " ".join(_filler(rng, filler)) + " ", str(rng.choice(PLACES)).title()
        answers = [] if unanswered and row % unanswered == 0 else [{"text": place, "answer_start": len(before)}]
        context = before + f"{place} " * len(answers) + " ".join(_filler(rng, filler))
        paragraphs.append({"context": context, "qas": [{"id": f"q{row}", "question": "where", "answers": answers}]})
    path.write_text(json.dumps({"data": [{"title": "made up", "paragraphs": paragraphs}]}))
    return path


def pairs(rows=180, seed=0):
    frame = labelled(rows, seed)
    return pd.DataFrame({"source": frame["text"], "target": [" ".join(TOPICS[label]) for label in frame["label"]]})


def chants(rows=150, seed=0):
    """Each word follows from the one before."""
    rng = np.random.default_rng(seed)
    return pd.DataFrame({"text": [" ".join((FILLERS * 2)[start:][:8]) for start in rng.integers(0, 10, rows)]})


@functools.cache
def model(kind):
    import transformers as library

    folder, size = Path(_FOLDER.name) / kind, {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 32}
    if kind in ("vit", "resnet"):
        companion = library.ViTImageProcessor(size={"height": 16, "width": 16})
        config = library.ViTConfig(**size, intermediate_size=48, image_size=16, patch_size=8)
        if kind == "resnet":
            config = library.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    else:
        companion = _tokenizer(kind)
        ids = {"vocab_size": len(companion), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
        config = {
            "bert": lambda: library.BertConfig(**size, **ids, intermediate_size=48, max_position_embeddings=64),
            "gpt2": lambda: library.GPT2Config(**size, **ids, max_position_embeddings=64),
            "t5": lambda: library.T5Config(
                **size, **ids, num_decoder_layers=2, d_kv=16, d_ff=48, decoder_start_token_id=0
            ),
        }[kind]()
    maker = {"gpt2": library.AutoModelForCausalLM, "t5": library.AutoModelForSeq2SeqLM}.get(kind, library.AutoModel)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        maker.from_config(config).save_pretrained(folder)
    companion.save_pretrained(folder)
    return f"hf:{folder}"


def _tokenizer(kind):
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    letters = [chr(code) for code in range(ord("a"), ord("z") + 1)]
    entries = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS, *letters, *(f"##{letter}" for letter in letters), "|"]
    inner = tokenizers.Tokenizer(tokenizers.models.WordPiece({e: n for n, e in enumerate(entries)}, unk_token="[UNK]"))
    inner.normalizer = tokenizers.normalizers.BertNormalizer()
    inner.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    inner.decoder = tokenizers.decoders.WordPiece()
    single, pair = {
        "bert": ("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1"),
        "t5": ("$A [SEP]", "$A [SEP] $B [SEP]"),
        "gpt2": ("$A", "$A $B"),
    }[kind]
    inner.post_processor = tokenizers.processors.TemplateProcessing(single, pair, [("[CLS]", 2), ("[SEP]", 3)])
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (kind == "bert")]
    special = {"unk_token": "[UNK]", "bos_token": "[CLS]", "eos_token": "[SEP]"}
    special |= {} if kind == "gpt2" else {"pad_token": "[PAD]"}
    return PreTrainedTokenizerFast(tokenizer_object=inner, model_input_names=names, **special)


def plainly(folder, head):
    """The exported model and tokenizer, as anyone would load them."""
    import transformers as library

    network = getattr(library, f"AutoModelFor{head}").from_pretrained(folder / "model")
    return network.requires_grad_(False), library.AutoTokenizer.from_pretrained(folder / "model")
