"""How the rows of text tasks are held out and dealt, and FedNLP's own files."""

import dataclasses
import json

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.spatial.distance import jensenshannon
from support import SHARED, needs_shared, read

from fedloom import FedloomError
from fedloom.data.answers import gold_answers
from fedloom.data.reading import Options
from fedloom.data.sources import load_files
from fedloom.engine.parts import Given, choose_parts
from fedloom.engine.splitting import divide
from fedloom.engine.topics import embed
from fedloom.job.loading import load_job
from fedloom.job.schema import Data
from fedloom.report.page import Split, divergences, render, split_picture
from fedloom.workflows.partition import write_partition

TOPICS = [
    "goal striker referee football match league",
    "soup onion garlic recipe oven butter",
    "galaxy planet telescope orbit comet star",
]


def divided(rows=None, job=None, **settings):
    given, overrides = Given(train=rows), {key.replace("_", ".", 1): value for key, value in settings.items()}
    return divide(choose_parts(load_job(job or {}, overrides), given), given)


def by_client(division, tables, column):
    population = division.population
    return [tables["train"].take(population.rows(client)).texts(column) for client in range(len(population))]


def on_topics(count=90):
    rng = np.random.default_rng(0)
    return [" ".join(rng.choice(TOPICS[row % 3].split(), rng.integers(5, 9))) for row in range(count)]


def tagged(count=120):
    kinds = [["B-PER", "I-PER", "B-DATE"], ["B-LOC", "O", "B-PER"], ["O", "O", "B-DATE"]]
    return pd.DataFrame({"tokens": [["a", "b", str(row)] for row in range(count)], "tags": kinds * (count // 3)})


def questions(count=60):
    contexts = [f" passage {row // 3} says yes" for row in range(count)]
    answers = [{"text": ["yes"], "answer_start": [context.index("yes")]} for context in contexts]
    answers[1] = {"text": [], "answer_start": []}
    frame = pd.DataFrame({"question": on_topics(count), "context": contexts, "answers": answers})
    return frame.assign(source=["news", "wiki"] * (count // 2))


def chats(count=60):
    rows = [(f"d{row // 3}", f"say {row}", f"say {row + 1}") for row in range(count)]
    return pd.DataFrame(rows, columns=["chat", "source", "target"])


def test_tagging_deals_by_the_set_of_entity_types():
    settings = {"clients_count": 3, "data_test_fraction": 0.0, "clients_partition": {"name": "shards", "per_client": 1}}
    division, tables = divided(tagged(), **settings)
    assert division.classes is None and division.strata_names == ["LOC + PER", "no entity", "PER"]
    assert [len(set(own)) for own in by_client(division, tables, "tags")] == [1, 1, 1]


def test_questions_deal_by_source_and_other_tasks_point_to_clusters():
    assert divided(questions(), clients_partition="label-mix")[0].strata_names == ["news", "wiki"]
    with pytest.raises(FedloomError, match='"cluster"'):
        divided(on_topics(), clients_partition="dirichlet")


def test_rows_with_one_input_are_held_out_together_but_dealt_apart():
    pairs = pd.DataFrame({"mr": [f"name[{row % 20}]" for row in range(90)], "ref": on_topics()})
    for frame, column in ((pairs, "mr"), (questions(), "context")):
        division, tables = divided(frame, clients_count=3, data_validation_fraction=0.2)
        assert sum(len(set(table.texts(column))) for table in tables.values()) == 20 and len(tables) == 3
        assert sum(map(len, tables.values())) == len(frame)
        first, second, _ = map(set, by_client(division, tables, column))
        assert first & second
    assert len(divided(questions().assign(context=" passage 0 says yes")[:30])[1]["test"]) == 6


@pytest.mark.parametrize("group", [{}, {"data_group": False}])
def test_a_dialogue_stays_on_one_side(group):
    _, tables = divided(chats(), data_dialogue="chat", **group)
    assert sum(len(set(table.texts("chat"))) for table in tables.values()) == 20 and len(tables["test"]) == 12


def test_a_guessed_task_reads_its_short_targets_as_written(tmp_path):
    frame = pd.DataFrame({"source": on_topics(), "target": [f' "word {row}"' for row in range(90)]})
    frame.to_csv(tmp_path / "a.csv", index=False)
    division, tables = divided(data_train=tmp_path / "a.csv", data_test_fraction=0.0)
    assert division.data.task == "seq2seq" and tables["train"].texts("target") == list(frame["target"])


def test_clusters_find_topics():
    settings = {"data_test_fraction": 0.0, "clients_count": 3}
    division, tables = divided(on_topics(), clients_partition={"name": "cluster", "alpha": 0}, **settings)
    found = [set(" ".join(own).split()) for own in by_client(division, tables, "text")]
    assert sorted(map(sorted, found)) == sorted(sorted(topic.split()) for topic in TOPICS)
    assert division.strata_names == ["cluster 1", "cluster 2", "cluster 3"]

    def mixed(alpha):
        return divided(on_topics(), clients_partition={"name": "cluster", "alpha": alpha, "clusters": 3}, **settings)[0]

    skewed, even = (split_picture(Split.of(d.population, d.strata, d.strata_names)) for d in (mixed(0.01), mixed(1e4)))
    assert skewed["divergence"]["mean"] > 0.3 > 0.1 > even["divergence"]["mean"] and skewed["sizes"] == [30, 30, 30]
    assert np.array_equal(mixed(1).population.order, mixed(1).population.order)


def test_embeddings_are_the_models_own():
    from transformers import AutoModel, AutoTokenizer

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", on_topics(5)
    batch = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        sums = (AutoModel.from_pretrained(name)(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
    np.testing.assert_allclose(embed(texts, f"hf:{name}"), torch.nn.functional.normalize(sums), atol=1e-5)


def test_the_picture_measures_how_far_clients_differ():
    mixes = np.array([[5, 0, 0], [0, 2, 2], [3, 1, 0]])
    expected = [[jensenshannon(p, q, base=2) ** 2 for q in mixes] for p in mixes]
    np.testing.assert_allclose(divergences(mixes), expected, atol=1e-12)
    strata = np.concatenate([np.zeros(200, int), np.arange(1, 31)])
    picture = split_picture(Split(np.arange(230) % 2, strata, ["no entity", *(f"set {n}" for n in range(30))]))
    page = render("partition.html", split=picture)
    assert page.count("<svg") == 2 and "<image" not in page
    assert "no entity" in page and "12 others" in page and f"{15 / 115:.3f}" in page


@pytest.mark.parametrize(
    ("frame", "settings"), [(tagged(), {}), (questions(), {}), (chats(), {"data.dialogue": "chat"})]
)
def test_a_written_partition_reads_back_the_same(tmp_path, frame, settings):
    frame.to_json(tmp_path / "rows.jsonl", orient="records", lines=True)
    job = tmp_path / "job.toml"
    job.write_text('[data]\ntrain = "rows.jsonl"\n[clients]\ncount = 3\n')
    write_partition(job, settings, tmp_path / "out")
    before, after = divided(job=job, **settings), divided(job=tmp_path / "out" / "job.toml")
    data = before[0].data
    assert (after[0].data.task, after[0].data.input) == (data.task, data.input)
    for column in (*data.input, data.label):
        assert by_client(*before, column) == by_client(*after, column)
        assert before[1]["test"].lists(column) == after[1]["test"].lists(column)


def fednlp_file(path, groups, train=None, **attributes):
    count = len(next(iter(groups.values())))
    attributes["index_list"] = list(range(count))
    if train:
        attributes |= {"train_index_list": list(range(train)), "test_index_list": list(range(train, count))}
    with h5py.File(path, "w") as file:
        file["attributes"] = json.dumps(attributes)
        for group, values in groups.items():
            for number, value in enumerate(values):
                is_words = isinstance(value, list) and value and isinstance(value[0], str)
                file[f"{group}/{number}"] = np.array(value, h5py.string_dtype()) if is_words else value
    return path


def partition_file(path, methods):
    with h5py.File(path, "w") as file:
        for method, clients in methods.items():
            for client, lists in enumerate(clients):
                for split, ids in zip(("train", "test"), lists, strict=True):
                    file[f"{method}/partition_data/{client}/{split}"] = ids
    return str(path)


@pytest.fixture
def news(tmp_path):
    groups = {"X": [f"t\u00e9xt {number}" for number in range(30)], "Y": ["1", "2"] * 15}
    return fednlp_file(tmp_path / "news_data.h5", groups, 24, task_type="text_classification", label_vocab=None)


def test_a_fednlp_file_brings_its_own_test_rows(news):
    tested = [f"t\u00e9xt {number}" for number in range(24, 30)]
    for settings in ({}, {"data_test": news}):
        division, tables = divided(data_train=news, **settings)
        assert (division.data.task, division.data.input, division.strata_names) == (
            "text-classification",
            ["text"],
            ["1", "2"],
        )
        assert len(tables["train"]) == 24 and tables["test"].texts("text") == tested
    assert load_files("data.test", [str(news)], Options(Data())).table.texts("text") == tested
    assert {name: len(t) for name, t in divided(data_train=news, data_test_fraction=0.5)[1].items()} == {
        "train": 12,
        "test": 12,
    }


def test_fednlp_files_of_the_other_tasks(tmp_path):
    def trained(groups, **attributes):
        path = fednlp_file(tmp_path / "a.h5", groups, **attributes)
        division, tables = divided(data_train=path, data_test_fraction=0.0, clients_count=1)
        return division.data, tables["train"]

    data, table = trained({"X": [["a", "b"], ["c"]], "Y": [["O", "B-X"], ["O"]]})
    assert data.task == "sequence-tagging" and table.lists(data.label) == [("O", "B-X"), ("O",)]
    data, table = trained({"X": ["a", "b"], "Y": ["b", "c"], "history": [[], ["a"]]}, movie={"0": " m0", "1": "m1 "})
    assert (data.task, data.input) == ("seq2seq", ["history", "source"])
    assert table.lists("history") == [(), ("a",)] and table.texts("movie") == ["m0", "m1"]
    data, table = trained({"X_0/X": ["a", ""]})
    assert data.task == "language-modeling" and table.texts(data.label) == ["a", ""]
    groups = {"context_X": ["\u00e9 one two"] * 3, "question_X": ["a", "b", "a"], "question_ids": ["p", "q", "p"]}
    data, table = trained(groups | {"Y": [[2, 5], [6, 9], [2, 9]]}, label_index_list=["x", "y", "x"])
    assert gold_answers(table, data.input[1], data.label) == [[("one", 2), ("one two", 2)], [("two", 6)]]
    assert table.texts("source") == ["x", "y"]


def test_a_stored_partition_is_used_as_it_is(tmp_path, news):
    clients = [([2 * n + 1, 2 * n], [24 + n] if n < 6 else []) for n in range(12)]
    methods = {"niid_label_clients=12_alpha=1.0": clients, "uniform": [([0, 99], [])]}
    stored = {"name": "stored", "file": partition_file(tmp_path / "news_partition.h5", methods)}

    def using(method):
        return divided(data_train=news, clients_partition=stored | {"method": method})

    division, tables = using("niid_label_clients=12.0_alpha=1")
    assert by_client(division, tables, "text") == [[f"t\u00e9xt {n}" for n in own] for own, _ in clients]
    assert division.test_owners.tolist() == list(range(6)) and tables["test"].texts("text")[0] == "t\u00e9xt 24"
    with pytest.raises(FedloomError, match=r"one of: niid_label_clients=12_alpha=1.0, uniform"):
        using("niid_label_clients=12_alpha=10")
    with pytest.raises(FedloomError, match=r"lists example 99, which .* does not have"):
        using("uniform")
    with pytest.raises(FedloomError, match="holds partitions, not rows"):
        read(stored["file"])


def test_a_damaged_fednlp_file_is_one_message(news):
    content = news.read_bytes()
    for damaged in (
        content[: len(content) // 2],
        b"<html>",
        content.replace(b"HEAP", b"XXXX"),
        content.replace(b"GCOL", b"XXXX"),
    ):
        news.write_bytes(damaged)
        with pytest.raises(FedloomError, match=r"news_data.h5 .*damaged"):
            read(news)


@needs_shared
@pytest.mark.parametrize(
    ("job", "rows", "clients"),
    [("text-classification", 11_314, 100), ("tagging", 3394, 30), ("seq2seq", 42_061, 200), ("next-word", 6387, 299)],
)
def test_the_public_data_sets_are_read_whole(job, rows, clients):
    division, tables = divided(job=SHARED / "jobs" / f"{job}.toml")
    assert (len(tables["train"]), len(division.population)) == (rows, clients)


@pytest.mark.parametrize("labels", [np.linspace(0, 1, 90), [["a"], ["a", "b"], []] * 30, np.eye(3)[[0, 1, 2] * 30]])
def test_the_label_of_a_users_own_task_is_left_alone(labels):
    data = {"data": {"own_task": "mine.py:Mine", "test_fraction": 0.0}}
    given = Given(train=(on_topics(), labels))
    parts = choose_parts(load_job({}, {}), given)
    division, tables = divide(dataclasses.replace(parts, job=load_job(data, {}).job), given)
    assert division.classes is None and division.data.task == "text-classification"
    kept = tables["train"].column("y")
    assert list(map(list, kept.rows)) == labels if isinstance(labels, list) else np.array_equal(kept, labels)
