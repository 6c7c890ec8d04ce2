"""What is particular to pretrained models: the head, frozen layers, LoRA, the quick paths, and what can go wrong."""

import json
import os
import shutil
import tomllib

import numpy as np
import pytest
import texts
import torch
from PIL import Image
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from support import command, flat, run, sets, with_its_needs, write_images

import fedloom
from fedloom.algorithms.catalog import ALGORITHMS
from fedloom.errors import FedloomError
from fedloom.models.kernels import quick_attention
from fedloom.training import head, learner
from fedloom.training.lesson import Recipe
from fedloom.training.optimizer import StepRule


def classify(settings=None, kind="bert", train=None, **arguments):
    job = {"data.task": "text-classification", "model.name": texts.model(kind), "rounds": 1, "clients.count": 2}
    return run(job | (settings or {}), train=texts.labelled() if train is None else train, **arguments)


def job_of(folder):
    return tomllib.loads((folder / "job.toml").read_text())


def test_the_fitted_head_is_scikit_learns_discriminant(monkeypatch):
    monkeypatch.setattr(head, "_LEAST_SHRINKAGE", 0)
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 200_000, p=[0.6, 0.3, 0.1])
    features = (rng.normal(size=(200_000, 4)) + rng.normal(size=(3, 4))[labels] / 2) @ (np.eye(4) + 0.3) + 5
    totals = np.stack([features[labels == label].sum(0) for label in range(3)])
    sums = head.FeatureSums(
        *(torch.tensor(own).double() for own in (np.bincount(labels), totals, features.T @ features))
    )
    weight, bias = head.discriminant(sums)
    wanted = LinearDiscriminantAnalysis().fit(features, labels).predict_proba(features[:50])
    assert np.allclose((torch.tensor(features[:50]) @ weight.T + bias).softmax(1), wanted, atol=1e-3)


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_the_fitted_head_does_not_depend_on_the_split(kind):
    still = {"train.lr": 0.0, "model.dropout": 0.0, "runtime.precision": "fp32"}
    even = classify(still, kind)
    skewed = classify(still | {"clients.count": 6, "clients.per_round": 1, "clients.partition": "shards"}, kind)
    assert torch.allclose(even.model(["old soup"]), skewed.model(["old soup"]), atol=0.02)
    assert even.history[0]["train_loss"] < np.log(3) and skewed.history[0]["clients"] == 1


def test_a_fixed_head_stays_and_a_fitted_one_trains_on():
    def last(settings):
        return classify(settings).model.network.model.classifier.weight

    assert torch.equal(start := last({"train.lr": 0.0}), last({"rounds": 2}))
    assert not torch.equal(start, last({"rounds": 2, "model.head": "fitted"}))


@pytest.mark.parametrize("name", sorted(ALGORITHMS))
def test_every_algorithm_learns_with_its_defaults_on_the_small_bert(name):
    job = {"data.task": "text-classification", "model": texts.SMALL_BERT, "clients.count": 2} | with_its_needs(
        name, labels=5
    )
    result = run(job | {"rounds": 4}, train=texts.labelled(120))
    # Alone, a client has a few labels and no fitted head.
    assert result.summary["test"]["accuracy"] > (0.5 if name.startswith("local-") else 0.85)
    assert result.history[-1]["train_loss"] < result.history[0]["train_loss"]


def test_a_class_that_no_client_had_at_first_can_still_be_told_apart():
    features = torch.randn(400, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    features[:200] += 1
    totals = torch.stack([features[:200].sum(0), features[200:].sum(0), torch.zeros(6)])
    weight, bias = head.discriminant(head.FeatureSums(torch.tensor([200.0, 200, 0]), totals, features.T @ features))
    assert ((features @ weight.T + bias).argmax(1) == 2).sum() <= 2 and (20 * weight[2] @ weight.T + bias).argmax() == 2


def test_fednlps_recipe_is_one_setting(tmp_path):
    classify({"train.recipe": "fednlp", "algorithm": "fedopt"}, out=tmp_path / "opt")
    classify({"train.recipe": "fednlp", "algorithm": "fedprox"}, out=tmp_path / "prox")
    opt, prox = job_of(tmp_path / "opt"), job_of(tmp_path / "prox")
    assert opt["algorithm"] == {"name": "fedopt", "optimizer": "sgd", "lr": 1.0, "beta1": 0.0}
    wanted = {"optimizer": "adamw", "lr": 5e-5, "batch_size": 32, "warmup": 0.06, "clip_gradient": 1.0, "epochs": 1}
    assert opt["train"].items() >= wanted.items() and opt["model"]["head"] == "random" and "dropout" not in opt["model"]
    assert (prox["train"]["optimizer"], prox["train"]["lr"], prox["algorithm"]["mu"]) == ("sgd", 0.1, 0.5)
    recipe = Recipe(StepRule("sgd", 1), 1, warmup=0.3)
    assert [recipe.rate_share(step, 5) for step in range(5)] == [0.5, 1, 0.75, 0.5, 0.25]


def test_a_rate_set_by_hand_goes_to_the_optimiser_that_it_suits(tmp_path):
    for rate, optimizer in ((5e-5, "adamw"), (0.1, "sgd")):
        classify({"train.lr": rate}, out=tmp_path / optimizer)
        assert job_of(tmp_path / optimizer)["train"]["optimizer"] == optimizer


def test_frozen_weights_stay_and_are_never_sent():
    start = dict(classify({"train.lr": 0.0, "model.head": "random"}).model.network.model.named_parameters())
    result = classify({"model.freeze": "e,0", "model.head": "random"})
    ended = dict(result.model.network.model.named_parameters())
    frozen = [name for name in start if ".embeddings." in name or ".layer.0." in name]
    assert [name for name in start if torch.equal(start[name], ended[name])] == frozen
    sent = sum(own.numel() for name, own in start.items() if name not in frozen)
    assert result.history[0]["bytes_down"] == 2 * 4 * sent and 0 <= result.history[0]["bytes_up"] - 2 * 4 * sent < 200


@pytest.mark.parametrize("kind", ["bert", "gpt2"])  # Linear and Conv1D, both with layers that are not square
@pytest.mark.parametrize("average", ["exact", "naive"])
def test_loras_average_is_the_mean_of_the_clients_whole_models(tmp_path, kind, average):
    one, two = texts.labelled(30).iloc[:20], texts.labelled(30, seed=1)
    settings = {"model.lora": {"rank": 2, "average": average}, "model.head": "random", "algorithm": "fedavg"}
    settings |= {"train.eps": 1e-5, "train.lr": 0.01, "train.batch_size": 64, "train.epochs": 4}
    settings |= {"data.test_fraction": 0.0, "runtime.precision": "fp32"}

    def merged(name, clients):
        classify(settings | {"clients.count": len(clients)}, kind, clients, out=tmp_path / name)
        return torch.cat(
            [p.flatten() for p in texts.plainly(tmp_path / name, "SequenceClassification")[0].parameters()]
        )

    mean = 0.4 * merged("one", [one]) + 0.6 * merged("two", [two])
    assert ((merged("both", [one, two]) - mean).abs().max() < 1e-5) == (average == "exact")


def test_a_lora_model_predicts_the_same_once_merged(tmp_path):
    result = classify({"model.lora": {"rank": 2, "targets": ["query", "value"]}, "rounds": 2}, out=tmp_path)
    assert result.summary["parameters"] == 2 * 2 * 32 * 2 + 3 * 33
    assert torch.allclose(result.model(["old soup"]), fedloom.load(tmp_path)(["old soup"]), atol=1e-3)


@pytest.mark.parametrize("algorithm", ["fedavg", "fedprox"])
def test_training_only_the_words_in_use_changes_nothing(monkeypatch, algorithm):
    settings = {"algorithm": algorithm, "runtime.precision": "fp32", "model.head": "random", "train.steps": 3}
    narrow = classify(settings)
    monkeypatch.setattr(learner.Learner, "_can_narrow", lambda *_: False)
    assert torch.allclose(flat(narrow), flat(classify(settings)), atol=1e-4)


@pytest.mark.parametrize(("task", "kind"), [("text-classification", "bert"), ("language-modeling", "gpt2")])
def test_a_batch_that_goes_through_in_parts_gives_the_same_step(monkeypatch, task, kind):
    settings = {"data.task": task, "train.lr": 0.1, "train.by_length": False, "train.steps": 3, "model.dropout": 0.0}
    settings |= {"runtime.precision": "fp32", "model.head": "random"}
    whole = classify(settings, kind)
    monkeypatch.setattr(learner, "_STEP_VALUES", 40_000)
    parted = classify(settings, kind)
    assert torch.allclose(flat(whole), flat(parted), atol=1e-5) and not torch.equal(flat(whole), flat(parted))
    assert whole.history[0]["train_loss"] == pytest.approx(parted.history[0]["train_loss"], abs=1e-5)


@pytest.mark.parametrize("mask", ["none", "causal", "marks", "numbers"])
def test_plain_attention_is_torchs(mask):
    query, key, value = torch.randn(3, 2, 2, 5, 8, generator=torch.Generator().manual_seed(0))
    marks = torch.tensor([True, True, False, True, False]).expand(2, 1, 5, 5)
    options = {"causal": {"is_causal": True}, "marks": {"attn_mask": marks}, "numbers": {"attn_mask": marks.log()}}
    wanted = torch.nn.functional.scaled_dot_product_attention(query, key, value, **options.get(mask, {}))
    with torch.autocast("cpu", torch.bfloat16), quick_attention():
        found = torch.nn.functional.scaled_dot_product_attention(query, key, value, **options.get(mask, {}))
    assert torch.allclose(found.float(), wanted, atol=0.04)


@pytest.mark.parametrize(("kind", "model"), [("vit", {}), ("resnet", {}), ("vit", {"lora": {"rank": 2}})])
def test_image_models_learn_and_load_with_their_processor(tmp_path, kind, model):
    import transformers

    folder = write_images(tmp_path / "images", count=20)
    job = {"data.train": folder, "data.image_size": [16, 16], "model": {"name": texts.model(kind), **model}}
    result = run(job | {"rounds": 2}, out=tmp_path / "run")
    assert (
        result.summary["test"]["accuracy"] == 1 == fedloom.load(tmp_path / "run").evaluate(folder)["test"]["accuracy"]
    )
    pixels = np.random.default_rng(0).integers(0, 255, (1, 16, 16, 3), np.uint8)
    inputs = transformers.ViTImageProcessor.from_pretrained(tmp_path / "run/model")(Image.fromarray(pixels[0]))
    network = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "run/model")
    logits = network(torch.tensor(np.array(inputs["pixel_values"]))).logits
    assert torch.allclose(logits, result.model(pixels), atol=1e-3) and network.config.id2label[1] == "light"


@pytest.mark.parametrize(
    ("settings", "kind", "message"),
    [
        ({"data.task": "language-modeling"}, "bert", "is a bert model, which cannot do language-modeling"),
        ({"data.task": "seq2seq", "data.label": "label"}, "gpt2", "cannot do seq2seq. Use one like hf:google-t5"),
        ({}, "vit", "is a vit model, which cannot do text-classification"),
        ({"model.name": "mlp"}, "bert", "does not read text"),
        ({"model.name": "google/bert"}, "bert", 'write "hf:google/bert"'),
        ({"model.name": "hf:./nowhere"}, "bert", "is not a model's folder"),
        ({"data.max_length": 65}, "bert", "takes at most 64 tokens"),
        ({"model.freeze": [2]}, "bert", "the blocks are 0 to 1"),
        ({"model.freeze": ["atention"]}, "bert", "Did you mean 'attention'"),
        ({"model.lora": {"targets": "querry"}}, "bert", "Did you mean 'query'"),
        ({"data.beams": 2}, "bert", "data.beams is for seq2seq"),
    ],
)
def test_a_mistake_gets_one_message(settings, kind, message):
    with pytest.raises(FedloomError, match=message):
        classify(settings, kind)


def test_without_a_network_the_message_says_so(tmp_path):
    texts.labelled().to_csv(tmp_path / "rows.csv", index=False)
    (tmp_path / "job.toml").write_text('[data]\ntrain = "rows.csv"\n')
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "cache")}
    done = command("run", tmp_path / "job.toml", "--out", tmp_path / "run", *sets({"model": "hf:a/b"}), env=offline)
    assert done.returncode == 1 and done.stderr.startswith("Error: Cannot download hf:a/b: there is no network")


def test_a_models_own_code_and_pickles_are_never_run_unasked(tmp_path):
    folder = shutil.copytree(texts.model("bert")[3:], tmp_path / "remote")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "own", "auto_map": {"AutoConfig": "own.C"}}))
    with pytest.raises(FedloomError, match="code of its own, which is never run unasked"):
        classify({"model.name": f"hf:{folder}"})
    assert not (tmp_path / "ran").exists()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(FedloomError, match="a pickle is never opened"):
        classify({"model.name": f"hf:{folder}"})


def test_an_exported_model_starts_another_run(tmp_path):
    first = classify({"rounds": 16}, out=tmp_path / "first")
    second = classify({"model.name": f"hf:{tmp_path / 'first/model'}", "train.lr": 0.0})
    assert second.summary["test"]["accuracy"] >= first.summary["test"]["accuracy"] - 0.05 > 0.8
