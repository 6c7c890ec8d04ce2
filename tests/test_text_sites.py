"""Text between sites, under secure aggregation."""

import shutil
from functools import partial

import pytest
import texts
import torch
from federation import THREE, Federation
from support import flat, run

import fedloom
from fedloom.deploy.protocol import Setup
from fedloom.deploy.site.work import Work
from fedloom.deploy.terms import Terms, at_site, shared_part
from fedloom.engine.parts import Given
from fedloom.errors import FedloomError
from fedloom.job.loading import load_job

NO_TABLE = {"data.label": None, "train.lr": None, "rounds": 2, "runtime.precision": "fp32"}


def federation_of(folder, write, settings, suffix):
    class Own(Federation):
        def rows(self, site):
            return folder / "exports" / f"{site}{suffix}"

    (folder / "exports").mkdir()
    for seed, site in enumerate(THREE):
        write(folder / "exports" / f"{site}{suffix}", seed)
    return Own(folder, NO_TABLE | settings)


def test_sites_find_the_tags_and_the_vocabulary_that_the_simulation_finds(tmp_path):
    def write(path, seed):
        texts.write_conll(path, texts.tagged(60, seed) + [[(f"private{seed}", "O")]] * 30)

    model = {"name": "lstm", "hidden": 8, "embedding": 8}
    federation = federation_of(tmp_path, write, {"data.task": "sequence-tagging", "model": model}, ".conll")
    simulated = run(job=federation.job)
    (south := federation.rows("south")).write_text(south.read_text().replace("B-person", "B-PER"))
    served = federation.serve()
    joined = {site: federation.join(site, labels={"B-PER": "B-person"} if site == "south" else {}) for site in THREE}
    server, sites = served.result(100).summary, {site: own.result(100) for site, own in joined.items()}
    real = fedloom.load(tmp_path / "north")
    assert real.task == simulated.model.task and server["secure_aggregation"]
    assert "oslo" in real.task.features.vocabulary and "private1" not in real.task.features.vocabulary
    assert server["test"] == pytest.approx(simulated.summary["test"], abs=0.02) and "f1" in sites["north"]["alone"]


def test_sites_start_from_their_own_copy_of_a_model_and_sum_its_head_masked(tmp_path):
    model = {"name": texts.model("bert"), "freeze": ["embeddings"]}
    federation = federation_of(
        tmp_path, lambda path, seed: texts.labelled(90, seed).to_csv(path, index=False), {"model": model}, ".csv"
    )
    with pytest.raises(FedloomError, match=r"organiser's folder 'hf:\./bert'.*--set model.name=hf:FOLDER"):
        federation.join("north").result(60)
    copy = shutil.copytree(texts.model("bert")[3:], tmp_path / "copy")
    server = federation.serve()
    sites = [federation.join(site, settings={"model.name": f"hf:{copy}"}) for site in THREE]
    assert {site.result(120)["model_sha256"] for site in sites} == {server.result(60).summary["model_sha256"]}
    wanted = run(job=federation.job).model(["old soup", "the moon"])
    assert torch.allclose(fedloom.load(tmp_path / "north")(["old soup", "the moon"]), wanted, atol=0.2)


@pytest.mark.parametrize("task", ["question-answering", "seq2seq"])
def test_a_rehearsal_gives_the_simulations_model(tmp_path, task):
    job = {"data.task": task, "rounds": 1, "clients.count": 3, "runtime.precision": "fp32", "train.optimizer": "sgd"}
    if task == "seq2seq":
        job |= {"model": {"name": texts.model("t5"), "lora": {"rank": 2}}, "data.max_target_length": 4}
        texts.pairs().to_csv(rows := tmp_path / "rows.csv", index=False)
    else:
        job["model"], rows = texts.model("bert"), texts.write_squad(tmp_path / "rows.json", 180)
    simulated, rehearsed = run(job, train=rows), run(job | {"runtime.name": "grpc"}, train=rows)
    assert torch.allclose(flat(simulated), flat(rehearsed), atol=1e-5)
    assert rehearsed.summary["test"] == pytest.approx(simulated.summary["test"], abs=1e-3)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"name": "hf:/etc"}, "organiser's folder"),
        ({"name": "hf:../models/x"}, "organiser's folder"),
        ({"name": "hf:a/b", "trust_remote_code": True}, "Read it, then --set model.trust_remote_code=true"),
        ({"name": "lstm", "vectors": "/etc/passwd"}, r"names a file \(model.vectors\)"),
    ],
)
def test_the_server_can_make_a_site_open_no_file_and_run_no_code(model, message):
    with pytest.raises(FedloomError, match=message):
        at_site({"model": model}, {}, [], {}, Given())


def test_a_job_that_names_no_model_lets_the_server_choose_only_a_default(tmp_path):
    localise = partial(at_site, code={}, files=[], own={}, given=Given())
    work = Work(Terms({}, {}), None, localise, Given(), tmp_path)
    with pytest.raises(FedloomError, match="a pretrained model that the accepted job does not name"):
        work.take(Setup({"model": {"name": "hf:someone/anything"}}, {}, ""))


def test_sites_are_told_no_path():
    job = load_job({"model": {"name": "lstm", "vectors": "/data/glove.txt"}, "data.preprocess": "/code/a.py:f"}, {}).job
    assert shared_part(job) == {"data": {"preprocess": "a.py:f"}, "model": {"name": "lstm"}}
