"""Real processes, killed and starved in the ways that happen to real runs."""

import os
import resource
import shutil
import signal
import subprocess
import time

import numpy as np
import psutil
import pytest
from support import COMMAND, cold_command, metrics_of, run, sets, sha, summary_of, write_job

import fedloom
from fedloom import codec
from fedloom.engine import rounds

SETTINGS = {"rounds": 240, "algorithm": "scaffold", "clients.dropout": 0.1, "runtime.workers": 2, "eval_every": 0}
# Checkpoints after every round, so that kills land inside them too.
EAGER = [
    *COMMAND[:1],
    "-c",
    "from fedloom.engine import rounds; rounds._CHECKPOINT_SECONDS = 0; import fedloom.__main__",
]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return sha(run(SETTINGS, job=write_job(tmp_path_factory.mktemp("unbroken"))))


def lines_in(out):
    return (out / "metrics.jsonl").read_bytes().count(b"\n") if (out / "metrics.jsonl").exists() else 0


def start(job_file, out, past_round, launcher=COMMAND, settings=SETTINGS):
    arguments = [*launcher, "run", job_file, "--out", out, *sets(settings)]
    process = psutil.Popen(arguments, stderr=subprocess.PIPE, text=True, start_new_session=True)
    while lines_in(out) <= past_round:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)
    return process, process.children(recursive=True)


def ends_cleanly(process, children):
    errors = process.communicate(timeout=30)[1]
    deadline = time.monotonic() + 30
    for child in children:
        while child.is_running() and not is_dead(child):
            assert time.monotonic() < deadline
            time.sleep(0.02)
    assert children and "Traceback" not in errors
    return errors


def is_dead(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def resumes(job_file, out):
    result = run(SETTINGS, job=job_file, out=out)
    assert [line["round"] for line in metrics_of(out)] == list(range(1, 241))
    return sha(result)


@pytest.mark.parametrize("launcher", [COMMAND, EAGER], ids=["timed", "eager"])
def test_kill_9_costs_nothing(job_file, tmp_path, unbroken, launcher):
    for past_round in (0, 130):
        process, children = start(job_file, tmp_path / "out", past_round, launcher)
        process.kill()
        ends_cleanly(process, children)
    assert resumes(job_file, tmp_path / "out") == unbroken


def test_a_killed_worker_ends_the_run(job_file, tmp_path, unbroken):
    process, children = start(job_file, tmp_path / "out", 10)
    children[-1].kill()
    assert "worker process was killed by signal 9" in ends_cleanly(process, children)
    assert process.returncode == 1 and resumes(job_file, tmp_path / "out") == unbroken


def test_ctrl_c_ends_the_run(job_file, tmp_path, unbroken):
    process, children = start(job_file, tmp_path / "out", 10)
    os.killpg(process.pid, signal.SIGINT)
    assert "Run the same command to resume" in ends_cleanly(process, children)
    assert process.returncode == 130 and resumes(job_file, tmp_path / "out") == unbroken


@pytest.mark.parametrize("limit", [300, 2500, 20_000], ids=["at once", "checkpoint", "metrics"])
def test_a_disk_that_takes_no_more_ends_the_run(job_file, tmp_path, unbroken, limit):
    def restrict():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    done = cold_command("run", job_file, "--out", tmp_path / "out", *sets(SETTINGS), preexec_fn=restrict)
    assert done.returncode == 1 and "Cannot write" in done.stderr and "Traceback" not in done.stderr
    assert resumes(job_file, tmp_path / "out") == unbroken


def test_two_runs_cannot_share_a_folder(job_file, tmp_path):
    process, children = start(job_file, tmp_path / "out", 0, settings=SETTINGS | {"rounds": 10**6})
    try:
        with pytest.raises(fedloom.FedloomError, match="Another run is writing"):
            run(SETTINGS, job=job_file, out=tmp_path / "out")
        assert process.poll() is None
    finally:
        process.kill()
        ends_cleanly(process, children)


def test_slow_rounds_are_each_saved(job_file, tmp_path, monkeypatch):
    class FailsLate(fedloom.FedAvg):
        def round(self, state, server):
            return super().round(state, server) if server.round < 4 else 1 / 0

    monkeypatch.setattr(rounds, "_CHECKPOINT_SECONDS", 0)
    with pytest.raises(fedloom.FedloomError, match=r"test_interruptions.py, line \d+: ZeroDivisionError"):
        run(job=job_file, algorithm=FailsLate, out=tmp_path / "out")
    assert codec.read(tmp_path / "out" / "private" / "checkpoint").round == 3


def test_a_changed_job_data_or_plug_in_is_refused_and_nothing_is_lost(job_file, tmp_path):
    plugin, out = tmp_path / "own.py", tmp_path / "out"
    plugin.write_text(source := "import fedloom\nclass Own(fedloom.FedAvg):\n    pass\n")
    settings = {"algorithm": "own.py:Own"}
    expected = sha(run(settings, job=job_file, out=out))

    def refused(changes, message):
        with pytest.raises(fedloom.FedloomError, match=message):
            run(settings | changes, job=job_file, out=out)
        assert summary_of(out)["model_sha256"] == expected and len(metrics_of(out)) == 4

    refused({"seed": 1}, "another job: seed was 0 and is now 1")
    refused({"rounds": 2}, "already run 4 rounds")
    plugin.write_text(source + "    gathers = True\n")
    refused({}, r"own.py:Own\) has changed")
    plugin.write_text(source)
    rows = dict(np.load(tmp_path / "rows.npz"))
    rows["x"][0, 0] += 1
    np.savez(tmp_path / "rows.npz", **rows)
    refused({}, r"rows.npz\) has changed")


def test_a_moved_project_resumes(tmp_path):
    (tmp_path / "old").mkdir()
    job_file = write_job(tmp_path / "old")
    expected = sha(run({"algorithm": "scaffold", "rounds": 8}, job=job_file))
    run({"algorithm": "scaffold"}, job=job_file, out=tmp_path / "old" / "out")
    new = shutil.move(tmp_path / "old", tmp_path / "new [1]")
    assert sha(run({"algorithm": "scaffold", "rounds": 8}, job=new / "job.toml", out=new / "out")) == expected


def test_the_written_job_repeats_and_continues_the_run(job_file, tmp_path):
    expected = sha(run({"algorithm": "fedopt"}, job=job_file, out=tmp_path / "out"))
    assert sha(run(job=tmp_path / "out" / "job.toml")) == expected
    assert run({"rounds": 6}, job=tmp_path / "out" / "job.toml", out=tmp_path / "out").summary["rounds"] == 6


def test_a_folder_of_other_files_is_not_overwritten(job_file, tmp_path):
    before = job_file.read_text()
    with pytest.raises(fedloom.FedloomError, match="holds no run"):
        run(job=job_file, out=tmp_path)
    assert job_file.read_text() == before
