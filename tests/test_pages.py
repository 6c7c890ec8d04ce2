"""The pages, as a real browser builds them."""

import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from support import patients

import fedloom

HOSTILE = "<img src=x onerror=alert(1)>$\\bad$ 猫"
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")


class Page(HTMLParser):
    def __init__(self, path, profile):
        super().__init__()
        self.tags, self.text, self.links = [], "", []
        flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--disable-component-update"]
        flags += [
            "--disable-sync",
            "--no-first-run",
            f"--user-data-dir={profile}",
            *["--no-sandbox"] * (os.geteuid() == 0),
        ]
        self.feed(
            subprocess.run(
                ["chromium", *flags, "--dump-dom", path.as_uri()],
                capture_output=True,
                text=True,
                check=True,
                timeout=120,
            ).stdout
        )

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if re.search("href|src", name) and not value.startswith("#")]

    def handle_data(self, data):
        self.text += data


def test_pages_are_whole_and_keep_users_text_as_text(tmp_path):
    (tmp_path / "sites").mkdir()
    for seed, name in enumerate(["<script>x", "south"]):
        patients(seed=seed).replace({"sick": HOSTILE}).to_csv(tmp_path / "sites" / f"{name}.csv", index=False)
    job = {"rounds": 3, "data.train": tmp_path / "sites"}
    comparison = fedloom.compare(job, out=tmp_path / "out", sweep={"train.lr": [0.01, 0.1]}, progress=False)
    trial = comparison.rows[1].trials[0]

    report = Page(trial.folder / "report.html", tmp_path / "profile")
    assert report.tags.count("svg") == 5 and not report.links and not {"img", "script"} & set(report.tags)
    for text in (
        HOSTILE,
        "<script>x",
        f"{trial.summary['test']['accuracy']:.4f}",
        "Scores by class",
        "Traffic",
        "lr = 0.01",
    ):
        assert text in report.text
    assert str(tmp_path) not in report.text and "10007" not in report.text  # no folder, no patient's id

    page = Page(tmp_path / "out" / "report.html", tmp_path / "profile")
    assert page.tags.count("svg") == 5 and "script" not in page.tags
    assert "<script>x" in page.text and "beats training alone" in page.text and len(page.links) == 6
