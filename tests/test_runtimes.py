"""One job gives one model, wherever it runs."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import texts
from federation import Broker, needs_broker
from on_runtime import VARIANTS, outcome
from support import COMMAND, SHARED, command, run, sets, summary_of

from fedloom.job.schema import Runtime
from fedloom.job.settings import JobError
from fedloom.runtimes.gpus import place, slots

MPIEXEC = [Path(sys.executable).with_name("mpiexec"), "-n", "3"]
# Ray probes the network as it starts, so it gets a namespace that has only loopback.
LOOPBACK_ONLY = [tool] if (tool := SHARED / "tools" / "loopback-only").exists() and os.geteuid() == 0 else []
BOUNDS = ("centralized", "local", "local-fixmatch", "local-uda", "server-only")
KINDS = ("scaffold", "fedic", "fedmatch", "stages", "drop-outs")
simulated = cache(lambda variant: outcome(variant, {}))


def outcomes_of(launcher, settings, folder, variants=VARIANTS):
    script = [
        sys.executable,
        Path(__file__).with_name("on_runtime.py"),
        json.dumps(settings),
        folder / "out",
        *variants,
    ]
    done = subprocess.run([*launcher, *script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "out").read_text())


def assert_equal_to_the_simulation(outcomes, runtime):
    for variant, found in outcomes.items():
        if variant in BOUNDS and runtime in ("grpc", "mqtt"):
            assert "only a simulation can compute" in found
            continue
        assert isinstance(found, dict), found
        assert found["weights"] == pytest.approx(simulated(variant)["weights"], abs=2e-4), variant
        scores = dict(simulated(variant)["test"])
        if runtime in ("grpc", "mqtt"):  # the test rows are at the sites, and FedIC's teacher never leaves the server
            scores.pop("teacher_accuracy", None)
        assert found["test"] == pytest.approx(scores, abs=1e-4), variant
        assert found["runtime"]["name"] == runtime


def test_every_algorithm_under_mpi(tmp_path):
    assert_equal_to_the_simulation(outcomes_of(MPIEXEC, {}, tmp_path), "mpi")


def test_every_algorithm_over_grpc(tmp_path):
    assert_equal_to_the_simulation(outcomes_of([], {"runtime.name": "grpc", "runtime.workers": 1}, tmp_path), "grpc")


@needs_broker
def test_algorithms_over_mqtt(tmp_path):
    """Only the bytes travel in another way than over gRPC."""
    broker = Broker(tmp_path)
    try:
        outcomes = outcomes_of([], {"runtime.name": "mqtt", "runtime.broker": broker.address}, tmp_path, KINDS)
    finally:
        broker.stop()
    assert_equal_to_the_simulation(outcomes, "mqtt")


def test_algorithms_on_a_ray_cluster_of_two_nodes(tmp_path):
    """One that keeps state, and one from a file: the others differ only on the server."""
    settings = {"runtime.name": "ray", "runtime.workers": 3}
    outcomes = outcomes_of(LOOPBACK_ONLY, settings, tmp_path, ["scaffold", "plug-in"])
    assert_equal_to_the_simulation(outcomes, "ray")
    assert outcomes["scaffold"]["runtime"]["processes"] == 3


def test_a_text_run_goes_from_one_machine_to_mpi_to_ray(tmp_path):
    texts.write_squad(tmp_path / "rows.json", 40)
    (job := tmp_path / "job.toml").write_text(f'model = "{texts.model("bert")}"\n[data]\ntrain = "rows.json"\n')
    run({"rounds": 1, "algorithm": "scaffold"}, job=job, out=tmp_path / "run")
    arguments = [
        *COMMAND,
        "run",
        job,
        "--out",
        tmp_path / "run",
        *sets({"algorithm": "scaffold", "runtime.workers": 1}),
    ]
    for number, start, runtime in ((2, [*MPIEXEC[:2], "2"], "mpi"), (3, LOOPBACK_ONLY, "ray")):
        own = sets({"rounds": number, "runtime.name": runtime})
        done = subprocess.run([*start, *arguments, *own], capture_output=True, text=True)
        assert done.stdout.count(f"Finished {number} rounds") == 1, done.stderr
        assert f"Resuming after round {number - 1}" in done.stderr
    wanted = run({"rounds": 3, "algorithm": "scaffold"}, job=job).summary["test"]
    assert summary_of(tmp_path / "run")["test"] == pytest.approx(wanted, abs=1e-3)


def test_under_mpi_an_error_is_told_once_and_ends_every_rank(job_file, tmp_path):
    (tmp_path / "own.py").write_text(
        "import fedloom\nclass Own(fedloom.FedAvg):\n    def train(self, c, w):\n        1 / 0\n"
    )
    arguments = [*MPIEXEC, *COMMAND, "run", job_file, "--out", tmp_path / "run", "--set", "algorithm=own.py:Own"]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=100)
    assert done.returncode == 1 and done.stderr.count("own.py, line 4: ZeroDivisionError") == 1
    assert "mpiexec -n 3" in command("run", job_file, "--out", tmp_path / "alone", "--set", "runtime.name=mpi").stderr


def test_workers_take_the_gpus_of_their_host_in_turn():
    workers, gpus = ["a", "b", "a", "a", "c"], {"a": 2, "b": 4, "c": 0}
    assert place(Runtime(), workers, gpus) == ["cuda:0", "cuda:0", "cuda:1", "cuda:0", "cpu"]
    assert place(Runtime(device="cpu"), workers, gpus) == ["cpu"] * 5
    assert place(Runtime(device="cuda:1"), workers[:4], {"a": 2, "b": 4}) == ["cuda:1"] * 4


def test_a_table_says_how_many_workers_each_gpu_gets():
    runtime = Runtime(gpus={"hostA": [2, 0, 1], "hostB": [2]})
    workers, gpus = ["hosta.lab"] * 3 + ["hostB"] * 2, {"hosta.lab": 3, "hostB": 1}
    assert place(runtime, workers, gpus) == ["cuda:0", "cuda:0", "cuda:2", "cuda:0", "cuda:0"]
    assert slots(runtime, "other", 8) == []
    for hosts, found, message in [
        (workers[1:], gpus, "3 workers on hosta.lab, but 2 run there"),
        (workers, gpus | {"hosta.lab": 2}, "needs GPU 2 of hosta.lab"),
        (workers[:3], {"hosta.lab": 3}, "names 'hostb', but the hosts are: hosta.lab"),
    ]:
        with pytest.raises(JobError, match=message):
            place(runtime, hosts, found)
