import subprocess
import sys

import pytest
from support import SHARED, cold_command, command, metrics_of, needs_shared, sets, summary_of


def test_the_demo_learns_and_fills_the_run_folder(tmp_path):
    done = cold_command("demo", cwd=tmp_path)
    out = tmp_path / "runs" / "demo"
    assert done.returncode == 0 and "report.html" in done.stdout
    assert {path.name for path in out.iterdir()} == {
        "job.toml",
        "metrics.jsonl",
        "summary.json",
        "model",
        "report.html",
        "private",
    }
    assert summary_of(out)["test"]["accuracy"] > 0.95
    assert all({"round", "seconds", "bytes_up", "bytes_down"} <= line.keys() for line in metrics_of(out))


@pytest.mark.parametrize("setting", ["rouds=3", "rounds", "data.train=gone.csv", "train.lr=1e30"])
def test_an_error_is_one_line_without_a_traceback(job_file, tmp_path, setting):
    done = command("run", job_file, "--out", tmp_path / "out", "--set", setting)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith("Error: ")


def test_help_imports_nothing_heavy():
    code = "import sys, fedloom.cli; print({'torch', 'numpy', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@needs_shared
def test_the_mlp_job_reaches_its_accuracy(tmp_path):
    assert command("run", SHARED / "jobs" / "speed-mlp.toml", "--out", tmp_path).returncode == 0
    assert summary_of(tmp_path)["test"]["accuracy"] >= 0.78


@needs_shared
@pytest.mark.parametrize(("job", "rows"), [("speed-cnn", 50_000), ("speed-resnet", 12_406)])
def test_the_cifar_jobs_train(tmp_path, job, rows):
    short = {"rounds": 2, "eval_every": 0} | (
        {"model.width": 4} if job == "speed-resnet" else {"clients.per_round": 20}
    )
    assert command("run", SHARED / "jobs" / f"{job}.toml", "--out", tmp_path, *sets(short)).returncode == 0
    first, second = metrics_of(tmp_path)
    assert second["train_loss"] < first["train_loss"]
    assert summary_of(tmp_path)["rows"] == {"train": rows, "test": 10_000}
    assert summary_of(tmp_path)["details"]["classes"][0]["name"] == "airplane"
