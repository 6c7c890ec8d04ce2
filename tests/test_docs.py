import re
import tomllib

import pytest
from support import ROOT, command

from fedloom.job.loading import dotted, load_job
from fedloom.job.schema import Job

PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def blocks(language):
    found = [
        (path.name, code)
        for path, text in PAGES.items()
        for code in re.findall(rf"```{language}\n(.*?)```", text, re.S)
    ]
    return [pytest.param(code, id=name) for name, code in found]


@pytest.mark.parametrize("code", blocks("python"))
def test_each_python_sample_runs(code, tmp_path):
    if "runs/demo" in code:
        assert command("demo", cwd=tmp_path).returncode == 0
    (tmp_path / "sample.py").write_text(code)
    done = command("sample.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("text", blocks("toml"))
def test_each_job_sample_is_valid(text):
    assert load_job(tomllib.loads(text), {}).job != Job()


def test_every_key_is_documented():
    text = "".join(PAGES.values())
    assert [key for key, _ in dotted(Job().model_dump()) if f"`{key.removesuffix('.name')}" not in text] == []


def test_the_example_is_the_one_shown():
    assert (ROOT / "examples" / "sign_vote.py").read_text() in PAGES[ROOT / "docs" / "algorithms.md"]


def test_links_lead_somewhere():
    for path, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            page = (path.parent / target).resolve() if target else path
            headings = re.findall(r"^#+ (.*)", PAGES.get(page, ""), re.M)
            assert page.exists() and anchor in [
                "",
                *(re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings),
            ], (path, target)
