"""Private set intersection against Python's sets, and ids as people really have them."""

import csv
from functools import partial

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from parties import people, train, write
from support import command

from fedloom import FedloomError
from fedloom.vertical.alignment import align
from fedloom.vertical.together import play


def shared_ids(out, party):
    with (out / "private" / "parties" / party / "shared-ids.csv").open(encoding="utf-8-sig", newline="") as file:
        return [row[0] for row in csv.reader(file)][1:]


def align_files(folder, **ids):
    for name, own in ids.items():
        (folder / f"{name}.csv").write_text("id,x\n" + "".join(f"{one},1\n" for one in own), encoding="utf-8")
    train({name: str(folder / f"{name}.csv") for name in ids}, "align", out=folder / "out")
    return [shared_ids(folder / "out", name) for name in ids]


@given(st.lists(st.lists(st.text("07aä七", min_size=1, max_size=2), min_size=1, unique=True), min_size=2, max_size=4))
def test_all_parties_find_the_intersection_in_one_order(lists):
    ids = {f"p{number}": own for number, own in enumerate(lists)}
    found = play(list(ids), {name: partial(align, ids=own, run="r", least=0) for name, own in ids.items()})
    for name, own in ids.items():
        assert [own[row] for row in found[name].rows] == sorted(set.intersection(*map(set, lists)))


def test_ids_stay_text(tmp_path):
    both = ["007", "123456789012345678", "1e5", "NA", "null", "true", "Ωμέγα", "李雷", "٣"]
    one, two = ["7", "123456789012345679", "1.0", "a", " 5 ", "e\u0301"], ["07", "1", "A", "100000", "3", "5", "é"]
    assert align_files(tmp_path, one=both + one, two=two + both[::-1]) == [sorted([*both, "5", "é"])] * 2


@pytest.mark.parametrize(
    ("one", "two", "message"),
    [
        (["a", "b", "a", "a"], ["a"], r"row 4.*'a' is repeated.* 2 rows"),
        (["1.23457E+17"] * 3, ["a"], "lost digits.*spreadsheet.* 3 rows"),
        (["a", "", " ", "b"], ["a"], "is empty.* 2 of 4 rows"),
        (["001", "002"], ["1", "2"], r"share 0 ids \(one has 2, two has 2\).*one has ids with leading zeros"),
        (["ab1", "ab2"], ["AB1", "AB2"], "share 0 ids.*letter case"),
        (["1", "2"], ["1.0", "2.0"], "two has ids in the form 7.0"),
        (["c-11", "c-22"], ["d-1", "d-2"], "4 at one, 3 at two"),
    ],
)
def test_bad_ids_are_refused_with_a_count_and_a_cause(tmp_path, one, two, message):
    with pytest.raises(FedloomError, match=message):
        align_files(tmp_path, one=one, two=two)


def test_too_little_overlap_is_refused_and_a_partial_miss_is_named(tmp_path, caplog):
    frames = people(100)
    with pytest.raises(FedloomError, match=r"share 30 ids.*at least 63"):
        train(frames | {"shop": frames["shop"][:30]})
    assert align_files(tmp_path, one=["08", "09", "10"], two=["8", "9", "10"])[0] == ["10"]
    assert "may miss some" in caplog.text and "leading zeros" in (tmp_path / "out" / "report.html").read_text()


def test_ids_that_a_data_frame_has_as_numbers(tmp_path):
    one = pd.DataFrame({"id": [123456789012345678, 123456789012345679, 5]})
    train({"one": one, "two": pd.DataFrame({"id": ["123456789012345679", "5"]})}, "align", out=tmp_path)
    assert shared_ids(tmp_path, "one") == ["123456789012345679", "5"]
    with pytest.raises(FedloomError, match="lost digits"):
        train({"one": one.astype(float), "two": one}, "align")


def test_long_numbers_in_a_workbook_are_refused(tmp_path):
    ids = pd.DataFrame({"id": [123456789012345678, 223456789012345678, 5]})
    ids.to_excel(tmp_path / "one.xlsx", index=False)
    with pytest.raises(FedloomError, match=r"row 2.*lost digits.* 2 rows"):
        train({"one": str(tmp_path / "one.xlsx"), "two": ids}, "align")


def test_the_command_aligns_three_files(tmp_path):
    frames = people(30, names=("bank", "shop", "clinic"))
    files = write(tmp_path, {name: own[4 * k : 20 + k] for k, (name, own) in enumerate(frames.items())})
    result = command("align", files["bank"], files["shop"], f"ward={files['clinic']}", "--out", tmp_path / "out")
    assert result.returncode == 0 and "12" in result.stdout, result.stderr
    assert shared_ids(tmp_path / "out", "ward") == frames["bank"]["id"][8:20].tolist()
