"""Groups texts by topic, with k-means on sentence embeddings."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import nn

from fedloom import seeds
from fedloom.data.answers import gold_answers
from fedloom.data.table import Array, Table
from fedloom.data.values import text_of
from fedloom.job.schema import TEXT_TASKS, Data
from fedloom.job.settings import JobError
from fedloom.models import hub
from fedloom.models.kernels import expect_many_shapes, quicken_linear_layers

_USUAL_COUNTS = {"question-answering": 30, "seq2seq": 50, "language-modeling": 50}  # FedNLP's; it has 10 for tagging
_MOST_TOKENS = 64
_MOST_CHARACTERS = 12 * _MOST_TOKENS
_BATCH_TOKENS = 1024
_MOST_FITTED = 20_000
_latest: dict[str, Array] = {}  # a comparison divides the same rows for each of its runs


def topics_of(table: Table, data: Data, count: int | None, model: str) -> Array:
    """Each row's cluster, numbered from the largest."""
    if data.task not in TEXT_TASKS:
        raise JobError(f'the cluster partition groups texts, but the task is {data.task}. Use "label-mix".')
    if not hub.is_pretrained(model):
        raise JobError(f"clients.partition.model = {model!r}: write hf:NAME or hf:FOLDER.")
    texts = text_of([text[:_MOST_CHARACTERS] or " " for text in _subjects(table, data)])
    count = count or max(1, min(_USUAL_COUNTS.get(str(data.task), 10), len(texts.names) // 5))
    if count > len(texts.names):
        raise JobError(
            f"{count} clusters need as many different texts, but there are {len(texts.names)}. "
            "Lower clients.partition.clusters, or clients.count if each client is one cluster."
        )
    if (key := hashlib.sha256(repr((model, texts.names)).encode()).hexdigest()) not in _latest:
        _latest.clear()
        _latest[key] = embed(texts.names, model)
    clusters = _k_means(_latest[key], count, seeds.stream(data.split_seed or 0, "clusters"))[texts.codes]
    return np.argsort(np.argsort(-np.bincount(clusters), kind="stable"))[clusters]


def embed(texts: list[str], model: str) -> Array:
    """The mean of each text's token vectors, at length 1. In fp32, so that the hardware hardly matters."""
    from loky import cpu_count

    torch.set_num_threads(1)  # torch's own threads would hang the workers that are forked later
    expect_many_shapes()
    tokenizer = hub.open_part("AutoTokenizer", model)
    network = hub.open_part("AutoModel", model, dtype=torch.float32).eval()
    encoder = network.get_encoder() if network.config.is_encoder_decoder else network
    quicken_linear_layers(encoder)
    tokens = [ids or [0] for ids in tokenizer(texts, truncation=True, max_length=_MOST_TOKENS)["input_ids"]]
    lengths = np.array(list(map(len, tokens)))
    batches = []
    for length in np.unique(lengths):  # texts of one length need no padding
        rows = np.flatnonzero(lengths == length)
        batches += np.array_split(rows, -(-len(rows) * length // _BATCH_TOKENS))

    @torch.inference_mode()
    def pooled(rows: Array) -> Any:
        states = encoder(input_ids=torch.tensor([tokens[row] for row in rows])).last_hidden_state
        return nn.functional.normalize(states.mean(dim=1)).numpy()

    with ThreadPoolExecutor(cpu_count(), initializer=torch.set_num_threads, initargs=(1,)) as pool:
        return np.concatenate(list(pool.map(pooled, batches)))[np.argsort(np.concatenate(batches))]


def _subjects(table: Table, data: Data) -> list[str]:
    """What FedNLP embeds for each task."""
    assert data.input and data.label
    if data.task == "sequence-tagging":
        return [" ".join(words) for words in table.lists(data.input[0])]
    if data.task == "question-answering" and not data.own_task:
        pairs = zip(table.texts(data.input[0]), gold_answers(table, data.input[1], data.label), strict=True)
        return [f"{question} {answers[0][0]}" if answers else question for question, answers in pairs]
    names = [data.label] if data.task == "seq2seq" and not data.own_task else data.input
    return [" ".join(parts) for parts in zip(*map(table.texts, names), strict=True)]


def _k_means(vectors: Array, count: int, rng: np.random.Generator) -> Array:
    from sklearn.cluster import KMeans
    from threadpoolctl import threadpool_limits  # type: ignore[import-untyped, unused-ignore]

    with threadpool_limits(1):  # with more, the order of its sums would depend on the machine
        means = KMeans(count, n_init=1, max_iter=50, random_state=int(rng.integers(2**31)))
        return means.fit(vectors[rng.permutation(len(vectors))[: max(count, _MOST_FITTED)]]).predict(vectors)
