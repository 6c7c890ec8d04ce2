"""Each text task from a file to predictions, checked against the exported model as the library itself runs it."""

import json
import math
import runpy

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import texts
import torch
from support import run, sha

import fedloom
from fedloom.errors import FedloomError
from fedloom.workflows.init import write_job
from fedloom.workflows.partition import write_partition
from fedloom.workflows.predictions import write_predictions

ODD = ["", "   ", "\u200e", "soup " * 3000, "東京の天気 🙂", "مرحبا", "[SEP] [PAD]", "=1+1", "x" * 5000]


def trained(folder, task, data, model, **settings):
    job = {"data.task": task, "data.train": data, "model": model, "rounds": 6, "clients.count": 2, "train.epochs": 3}
    return run(job | {key.replace("__", "."): value for key, value in settings.items()}, out=folder / "run")


def saved(folder, frame, name="rows.jsonl"):
    frame.to_json(folder / name, orient="records", lines=True)
    return folder / name


def predictions(folder, data, suffix=".jsonl"):
    write_predictions(fedloom.load(folder / "run"), [str(data)], out := folder / f"predictions{suffix}")
    if suffix == ".jsonl":
        return [json.loads(line) for line in out.read_text().splitlines()]
    return pd.read_csv(out, keep_default_na=False) if suffix == ".csv" else pd.read_parquet(out)


def check_evaluate(folder, result, data):
    assert fedloom.load(folder / "run").evaluate(data)["test"] == pytest.approx(result.summary["test"], abs=1e-4)


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_classification_with_a_transformer(tmp_path, kind):
    test = saved(tmp_path, frame := texts.labelled(60, seed=1), "test.jsonl")
    result = trained(
        tmp_path, "text-classification", saved(tmp_path, texts.labelled()), texts.model(kind), data__test=test
    )
    assert result.summary["test"]["accuracy"] > 0.9
    check_evaluate(tmp_path, result, test)
    network, tokenizer = texts.plainly(tmp_path / "run", "SequenceClassification")
    logits = network(**tokenizer(list(frame["text"]), padding=True, return_tensors="pt")).logits
    assert torch.allclose(logits, result.model(list(frame["text"])), atol=1e-3)
    assert [network.config.id2label[own] for own in logits.argmax(1).tolist()] == [
        row["prediction"] for row in predictions(tmp_path, test)
    ]
    assert str(texts.model(kind)[3:]) not in "".join(f.read_text() for f in (tmp_path / "run/model").glob("*.json"))


def test_two_columns_are_read_as_the_tokenizer_reads_a_pair(tmp_path):
    frame = texts.labelled().assign(more=lambda rows: rows["text"].to_numpy()[::-1])
    result = trained(
        tmp_path,
        "text-classification",
        saved(tmp_path, frame),
        texts.model("bert"),
        data__input=["text", "more"],
        rounds=1,
    )
    network, tokenizer = texts.plainly(tmp_path / "run", "SequenceClassification")
    logits = network(**tokenizer(list(frame["text"]), list(frame["more"]), padding=True, return_tensors="pt")).logits
    assert torch.allclose(logits, result.model(frame), atol=1e-3)


@pytest.mark.parametrize("pooling", ["max", "attention", "last"])
def test_classification_with_an_lstm_from_python_lists(pooling):
    frame = texts.labelled()
    job = {"data.task": "text-classification", "model": {"name": "lstm", "pooling": pooling, "hidden": 16}}
    result = run(job | {"rounds": 8, "clients.count": 2}, train=(list(frame["text"]), list(frame["label"])))
    assert result.summary["test"]["accuracy"] > 0.9
    assert list(result.predict(["we saw the moon today", "some soup then"])) == ["sky", "food"]
    assert len(result.predict([__file__, "hf:a/b"])) == 2
    with pytest.raises(FedloomError, match="could be a file or a text"):
        result.predict(__file__)
    alone, beside = result.model(["old goal"]), result.model(["old goal", "the " * 30])
    assert torch.allclose(alone[0], beside[0], atol=1e-5)


@pytest.mark.parametrize("kind", ["bert", "lstm"])
def test_tagging_gives_each_word_a_tag_however_long_or_odd(tmp_path, kind):
    test = texts.write_conll(tmp_path / "test.conll", sentences := texts.tagged(30, seed=1))
    train, model = (
        texts.write_conll(tmp_path / "a.conll", texts.tagged()),
        kind if kind == "lstm" else texts.model(kind),
    )
    result = trained(tmp_path, "sequence-tagging", train, model, data__test=test, train__lr=5e-3)
    assert result.summary["test"]["f1"] > 0.95
    assert [(own["name"], own["rows"]) for own in result.summary["details"]["classes"]] == [
        ("person", 30),
        ("place", 30),
    ]
    check_evaluate(tmp_path, result, test)
    long = [pair for sentence in sentences for pair in sentence] + [("\u200e", "O"), ("q" * 90, "O"), ("ada", "B-pet")]
    odd = texts.write_conll(tmp_path / "odd.conll", [long, sentences[0]])
    assert [len(row["prediction"]) for row in predictions(tmp_path, odd)] == [len(long), len(sentences[0])]
    assert predictions(tmp_path, odd, ".csv")["prediction"][1].split() == [tag for _, tag in sentences[0]]
    assert list(predictions(tmp_path, odd, ".parquet")["prediction"][1]) == [tag for _, tag in sentences[0]]
    unseen = fedloom.load(tmp_path / "run").evaluate(odd)["details"]["classes"][-1]
    assert (unseen["rows"], unseen["recall"]) == (1, 0)
    if kind == "bert":
        network, tokenizer = texts.plainly(tmp_path / "run", "TokenClassification")
        words = ["we", "zigzag", "ada", "near", "oslo"]
        encoded = tokenizer(words, is_split_into_words=True, return_tensors="pt")
        best = network(**encoded).logits[0].argmax(1)
        wanted = [network.config.id2label[int(best[encoded.word_to_tokens(n).start])] for n in range(len(words))]
        assert list(result.predict([words])) == [wanted]


def test_a_tagger_is_not_stopped_while_it_finds_nothing_but_its_loss_falls(tmp_path):
    train = texts.write_conll(tmp_path / "a.conll", texts.tagged())
    result = trained(
        tmp_path, "sequence-tagging", train, "lstm", stop__patience=2, train__epochs=1, train__lr=3e-4, rounds=8
    )
    assert [line["validation"]["f1"] for line in result.history[1:4]] == [0, 0, 0] and len(result.history) == 8


def test_a_partition_of_texts_keeps_the_default_for_text(tmp_path):
    texts.write_conll(tmp_path / "a.conll", texts.tagged())
    (tmp_path / "job.toml").write_text('[data]\ntrain = "a.conll"\n')
    write_partition(tmp_path / "job.toml", {}, tmp_path / "parts")
    assert '"fedavg"' in (tmp_path / "parts/job.toml").read_text()


def test_parts_of_speech_are_scored_by_word(tmp_path):
    sentences = [[(word, "NOUN" if tag != "O" else "X") for word, tag in own] for own in texts.tagged()]
    result = trained(tmp_path, "sequence-tagging", texts.write_conll(tmp_path / "a.conll", sentences), "lstm", rounds=3)
    assert list(result.summary["test"]) == ["accuracy", "loss"] and result.summary["test"]["accuracy"] > 0.9


def test_answers_are_found_in_any_window_and_withheld_where_there_is_none(tmp_path):
    train = texts.write_squad(tmp_path / "train.json", filler=30, unanswered=5)
    test = texts.write_squad(tmp_path / "test.json", 40, seed=1, filler=60, unanswered=5)
    settings = {"data__test": test, "data__max_length": 24, "train__lr": 3e-3}
    result = trained(tmp_path, "question-answering", train, texts.model("bert"), **settings)
    assert result.summary["test"]["exact_match"] > 0.9
    check_evaluate(tmp_path, result, test)
    paragraphs = json.loads(test.read_text())["data"][0]["paragraphs"]
    rows = predictions(tmp_path, test)
    assert rows[0]["prediction"] == "" and rows[1]["id"] == "q1" and max(row["start"] for row in rows) > 150
    for row, paragraph in zip(rows, paragraphs, strict=True):
        assert paragraph["context"][row["start"] :].startswith(row["prediction"])
    assert list(result.predict([{"question": "where", "context": "we saw Rome today"}])) == ["Rome"]
    network, tokenizer = texts.plainly(tmp_path / "run", "QuestionAnswering")
    encoded = tokenizer("where", "we saw Lima today", return_tensors="pt")
    assert tokenizer.decode(encoded["input_ids"][0, network(**encoded).start_logits.argmax()]) == "lima"


def test_seq2seq_writes_what_the_library_writes_and_counts_each_input_once(tmp_path):
    frame = texts.pairs(12, seed=1)
    test = saved(tmp_path, pd.concat([frame.assign(target="old old"), frame]), "test.jsonl")
    settings = {"data__test": test, "data__max_target_length": 8, "data__beams": 2, "rounds": 10}
    result = trained(tmp_path, "seq2seq", saved(tmp_path, texts.pairs()), texts.model("t5"), **settings)
    assert result.summary["test"]["rouge_l"] > 0.9
    check_evaluate(tmp_path, result, test)
    network, tokenizer = texts.plainly(tmp_path / "run", "Seq2SeqLM")
    written = [network.generate(**tokenizer(text, return_tensors="pt"))[0] for text in frame["source"]]
    assert [row["prediction"] for row in predictions(tmp_path, test)] == 2 * tokenizer.batch_decode(
        written, skip_special_tokens=True
    )
    assert network.lm_head.weight is network.shared.weight is network.decoder.embed_tokens.weight
    assert result.summary["parameters"] == sum(own.numel() for own in network.parameters())


def test_a_reply_sees_the_latest_turns_that_fit(tmp_path):
    turns = pd.DataFrame({"source": ["moon", "soup", "goal"], "target": ["soup", "goal", "ada"]})
    frame = pd.concat([turns.assign(talk=f"t{number}") for number in range(10)])
    settings = {"data__dialogue": "talk", "data__max_length": 8, "data__max_target_length": 3, "rounds": 1}
    model = trained(
        tmp_path, "seq2seq", saved(tmp_path, frame), texts.model("t5"), data__prefix="who", **settings
    ).model
    inputs = model.task.encode(model.read(tmp_path / "rows.jsonl")).inputs
    read = [model.task.features.text(inputs[row].tolist()) for row in range(3)]
    assert read == ["who moon", "who moon | soup", "who moon | soup | goal"]


def test_a_causal_transformers_perplexity_is_the_librarys(tmp_path):
    test = saved(tmp_path, frame := texts.chants(10, seed=1), "test.jsonl")
    result = trained(
        tmp_path,
        "language-modeling",
        saved(tmp_path, texts.chants()),
        texts.model("gpt2"),
        data__test=test,
        train__lr=1e-2,
    )
    network, tokenizer = texts.plainly(tmp_path / "run", "CausalLM")
    ids = torch.tensor([[2, *tokenizer(text)["input_ids"], 3] for text in frame["text"]])
    assert result.summary["test"]["perplexity"] == pytest.approx(math.exp(network(ids, labels=ids).loss), rel=1e-4)
    assert result.summary["test"]["top1_recall"] >= 7 / 8 and network.lm_head.weight is network.transformer.wte.weight
    assert list(result.predict(["very old", "the we"])) == ["then", "saw"]


def test_the_keyboard_never_offers_an_unknown_word_and_loads_without_fedloom(tmp_path):
    test = saved(tmp_path, pd.DataFrame({"text": ["the we saw zebra"]}), "test.jsonl")
    model = {"name": "lstm", "hidden": 24, "embedding": 16}
    result = trained(tmp_path, "language-modeling", saved(tmp_path, texts.chants()), model, data__test=test, rounds=12)
    assert 2 / 4 <= result.summary["test"]["top1_recall"] <= result.summary["test"]["top3_recall"] <= 3 / 4
    (tmp_path / "typed.txt").write_text("very old\nthe we\n")
    assert [row["prediction"] for row in predictions(tmp_path, tmp_path / "typed.txt")] == ["then", "saw"]
    network = runpy.run_path(tmp_path / "run/model/network.py")["build"]().eval()
    network.load_state_dict(safetensors.torch.load_file(tmp_path / "run/model/model.safetensors"))
    assert torch.equal(network(ids := torch.tensor([[2, 5, 6]])), result.model.network(ids))
    # Embeddings that also give the logits, their bias, three gates, and the projection.
    assert result.summary["parameters"] == 14 * 16 + 14 + 3 * 24 * (16 + 1 + 16) + 24 * 16


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_cifg_is_an_lstm_whose_forget_gate_is_one_minus_its_input_gate():
    from fedloom.models.recurrent import Keyboard

    ours, plain = Keyboard(torch.nn.Embedding(9, 4), 6, 0.0), torch.nn.LSTM(4, 6, proj_size=4, batch_first=True)

    def four_gates(tensor):
        admit, show, candidate = tensor.detach().chunk(3)
        return torch.cat([admit, -admit, candidate, show])

    gates = [four_gates(own) for own in (ours.from_word.weight, ours.from_state.weight, ours.from_word.bias)]
    plain.load_state_dict(dict(zip(plain.state_dict(), [*gates, torch.zeros(24), ours.projection.weight], strict=True)))
    ids = torch.randint(9, (3, 7))
    assert torch.allclose(ours(ids), plain(2 * ours.table(ids))[0] @ ours.table.weight.T, atol=1e-5)


def test_the_vocabulary_has_no_word_of_one_client_and_needs_no_spaces(tmp_path):
    own = {"a": ["secret 天気晴 rare"] * 9 + ["secret " * 500], "b": ["天気雨 shared"] * 30, "c": ["天気 shared"]}
    frame = pd.DataFrame([(client, text) for client, lines in own.items() for text in lines], columns=["who", "text"])
    partition = {"name": "column", "column": "who"}
    settings = {"clients__partition": partition, "clients__count": 3, "data__test_fraction": 0.0, "rounds": 1}
    result = trained(tmp_path, "language-modeling", saved(tmp_path, frame), "lstm", **settings)
    assert result.model.task.features.vocabulary == ["天", "気", "shared"]
    assert "secret" not in "".join(f.read_text(errors="ignore") for f in (tmp_path / "run").rglob("*") if f.is_file())


def test_word_vectors_start_the_embeddings(tmp_path):
    (tmp_path / "words.vec").write_text("3 2\nSoup 3 4 \nsoup 9 9\nnew york 1 1\nmoon -3 4\n")
    model, rows = {"name": "lstm", "vectors": str(tmp_path / "words.vec")}, saved(tmp_path, texts.labelled())
    trained(tmp_path, "text-classification", rows, model, train__lr=0.0, rounds=1)
    (tmp_path / "words.vec").write_text("soup 1 2\nmoon 1\n")
    loaded = fedloom.load(tmp_path / "run")
    table, numbers = loaded.network.table.weight.detach(), loaded.task.features.numbers
    assert np.allclose(table[[numbers["soup"], numbers["moon"]]] / table[numbers["soup"], 0] * 3, [[3, 4], [-3, 4]])
    with pytest.raises(FedloomError, match="line 2: should be a word and 2 numbers"):
        trained(tmp_path / "again", "text-classification", rows, model)


@pytest.mark.parametrize(
    ("task", "kind"),
    [
        ("text-classification", "bert"),
        ("text-classification", "gpt2"),
        ("text-classification", "lstm"),
        ("question-answering", "bert"),
        ("seq2seq", "t5"),
        ("language-modeling", "gpt2"),
        ("language-modeling", "lstm"),
    ],
)
def test_odd_texts_train_and_are_scored_and_those_cut_short_are_counted(tmp_path, task, kind, caplog):
    odd = pd.DataFrame({"text": [*ODD, *texts.labelled(31)["text"]], "label": ["food", "sky"] * 20})
    if task == "question-answering":
        odd = pd.DataFrame({"question": odd["text"], "context": odd["text"] + " oslo", "answer": "oslo"})
    odd = odd.set_axis(["source", "target"], axis=1) if task == "seq2seq" else odd
    settings = {"data__test": saved(tmp_path, odd, "test.jsonl"), "data__max_length": 64, "rounds": 1}
    settings |= {"data__max_target_length": 6} if task == "seq2seq" else {}
    result = trained(tmp_path, task, saved(tmp_path, odd), kind if kind == "lstm" else texts.model(kind), **settings)
    assert result.summary["rows"]["test"] == 40 and all(map(math.isfinite, result.summary["test"].values()))
    assert len(predictions(tmp_path, tmp_path / "test.jsonl")) == 40
    if task != "language-modeling":
        assert result.summary["cut_short"] == {"train": 1, "test": 1} and "1 of 40 were cut short" in caplog.text


def test_a_resumed_run_and_one_on_two_workers_give_the_same_model(tmp_path):
    rows, model = saved(tmp_path, texts.labelled()), {"name": texts.model("bert"), "dropout": 0.1}
    whole = trained(tmp_path / "whole", "text-classification", rows, model, rounds=3)
    trained(tmp_path, "text-classification", rows, model, rounds=1)
    assert sha(trained(tmp_path, "text-classification", rows, model, rounds=3)) == sha(whole)
    again = trained(tmp_path, "text-classification", rows, model, rounds=3)
    assert torch.equal(again.model(["old soup"]), whole.model(["old soup"]))
    shared = trained(tmp_path / "two", "text-classification", rows, model, rounds=3, runtime__workers=2)
    assert torch.allclose(shared.model(["old soup"]), whole.model(["old soup"]), atol=0.05)


@pytest.mark.parametrize(
    "task", ["text-classification", "sequence-tagging", "question-answering", "seq2seq", "language-modeling"]
)
def test_init_finds_the_task_and_compare_runs_its_job(tmp_path, task):
    data, kind = {
        "text-classification": lambda: (saved(tmp_path, texts.labelled(60)), "bert"),
        "sequence-tagging": lambda: (texts.write_conll(tmp_path / "a.conll", texts.tagged(40)), "bert"),
        "question-answering": lambda: (texts.write_squad(tmp_path / "a.json", 40), "bert"),
        "seq2seq": lambda: (saved(tmp_path, texts.pairs(30).assign(target=texts.labelled(30, 5)["text"])), "t5"),
        "language-modeling": lambda: (saved(tmp_path, texts.labelled(60)[["text"]]), "gpt2"),
    }[task]()
    findings = write_job([str(data)], {"model.name": texts.model(kind)}, tmp_path / "job.toml")
    assert findings[0].startswith(f"Task: {task}.")
    settings = {"rounds": 1, "runtime.workers": 1} | ({"data.max_target_length": 4} if task == "seq2seq" else {})
    fedloom.compare(tmp_path / "job.toml", out=tmp_path / "all", overrides=settings, progress=False)
    assert len(pd.read_csv(tmp_path / "all/results.csv")) == 3
