"""Tables as people really save them."""

import datetime
import gzip
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import patients, read, run, sha

from fedloom import FedloomError
from fedloom.data import delimited
from fedloom.data.table import Dates, Text

FRAME = patients()
JOB = {"rounds": 1, "model": "linear"}
TEXT = FRAME.to_csv(index=False)
HEADER, *LINES = TEXT.splitlines()


def as_text(text, encoding="utf-8"):
    return lambda path: path.write_bytes(text.encode(encoding))


def as_csv(frame=FRAME, **options):
    return lambda path: frame.to_csv(path, **{"index": False} | options)


def with_balance(style):
    return FRAME.assign(balance=FRAME["balance"].map(style))


def with_title_sheet(path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"About": ["Exported by the ward"]}).to_excel(book, sheet_name="notes", index=False)
        FRAME.to_excel(book, sheet_name="rows", index=False, startrow=3, startcol=1)
        book.sheets["rows"]["A1"] = "Patients, 2024"


FORMS = {
    "semicolons.csv": as_csv(sep=";", decimal=",", date_format="%d.%m.%Y"),
    "quoted decimal commas.csv": as_csv(decimal=","),
    "tabs.tsv": as_csv(sep="\t", na_rep="NULL"),
    "pipes.txt": as_csv(sep="|", na_rep="N/A"),
    "all quoted.csv": as_csv(quoting=1, na_rep="NA"),
    "row numbers.csv": as_csv(index=True, na_rep="?"),
    "columns reversed.csv": as_csv(FRAME.iloc[:, ::-1], na_rep="-"),
    "mark and crlf.csv": as_text("\ufeff" + TEXT.replace("\n", "\r\n")),
    "cr.csv": as_text(TEXT.replace("\n", "\r")),
    "title.csv": as_text(f"Ward report, all patients\nExported:,2024-01-31\n\n{TEXT}"),
    "padded title.csv": as_text(f"Ward report,,,,,,,\n,,,,,,,\n{TEXT}"),
    "separator hint.csv": as_text("sep=;\n" + FRAME.to_csv(index=False, sep=";")),
    "empty rows.csv": as_text("\n".join(["", HEADER, "", *LINES[:9], ",,,,,,,", "  ", *LINES[9:], "", ""])),
    "pasted.csv": as_text("\n".join([HEADER, *LINES[:9], HEADER, *LINES[9:]])),
    "footer.csv": as_text(f"{TEXT}Total,6000,,,,,,\n\nSource: the ward's own records\n"),
    "trailing commas.csv": as_text(TEXT.replace("\n", ",\n")),
    "headers.csv": as_text("\n".join([" Patient ID, AGE ,Weight,balance,Visit_Date,CITY,Smoker,Outcome", *LINES])),
    "spaces.csv": as_text(FRAME.to_csv(index=False, sep=";").replace(";", " ; ")),
    "american dates.csv": as_csv(date_format="%m/%d/%Y"),
    "british dates.csv": as_csv(date_format="%d/%m/%y"),
    "named months.csv": as_csv(date_format="%b %d, %Y"),
    "excel dates.csv": as_csv(date_format="%d-%b-%y"),
    "times.csv": as_csv(date_format="%Y-%m-%dT%H:%M:%SZ"),
    "dollars.csv": as_csv(with_balance(lambda v: f"${v:,.2f}" if v > 0 else f"(${-v:,.2f})")),
    "euros.csv": as_csv(
        with_balance(lambda v: f"{v:_.2f} €".replace(".", ",").replace("_", ".")), sep=";", decimal=","
    ),
    "capitals.csv": as_csv(
        FRAME.assign(smoker=FRAME["smoker"].astype(str).str.upper(), city=FRAME["city"].str.upper())
    ),
    "packed.csv.gz": as_csv(),
    "book.xlsx": lambda path: FRAME.to_excel(path, index=False),
    "titled book.xlsx": with_title_sheet,
    "rows.parquet": FRAME.to_parquet,
    "records.json": lambda path: FRAME.to_json(path, orient="records", date_format="iso", indent=1),
    "columns.json": lambda path: FRAME.to_json(path, date_format="iso"),
    "split.json": lambda path: FRAME.to_json(path, orient="split", date_format="iso"),
    "wrapped.json": lambda path: FRAME.to_json(path, orient="table", index=False),
    "lines.jsonl.gz": lambda path: FRAME.to_json(path, orient="records", lines=True, date_format="iso"),
}


@pytest.fixture(scope="module")
def clean():
    return sha(run(JOB, train=FRAME))


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_model(name, clean, tmp_path):
    FORMS[name](tmp_path / name)
    assert sha(run(JOB, train=tmp_path / name)) == clean


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_needs_its_key(encoding, clean, tmp_path):
    as_text(TEXT, encoding)(path := tmp_path / "rows.csv")
    with pytest.raises(FedloomError, match=r"rows\.csv is not UTF-8.*data\.encoding"):
        run(JOB, train=path)
    assert sha(run(JOB | {"data.encoding": encoding}, train=path)) == clean


def column_of(tmp_path, cells, delimiter=";", **settings):
    (tmp_path / "t.csv").write_text(f"a{delimiter}b\n" + "".join(f'"{cell}"{delimiter}x\n' for cell in cells))
    return read(tmp_path / "t.csv", **settings)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,5", "1.234", "2.000,25"], [1.5, 1234, 2000.25]),
        (["1.5", "1,234", "12,34,567"], [1.5, 1234, 1234567]),
        (["1 234,5", "\N{MINUS SIGN}2", "3-", "+4"], [1234.5, -2, -3, 4]),
        (["1'234.5", "1.5E+03", ".5"], [1234.5, 1500, 0.5]),
        (["12%", "0,5 %"], [0.12, 0.005]),
        (["70 kg", "82.5 kg", "n/a", "#DIV/0!"], [70, 82.5, np.nan, np.nan]),
        (["1700000001", "1700000002"], [1700000001, 1700000002]),
    ],
)
def test_numbers(tmp_path, cells, values):
    assert column_of(tmp_path, cells).numbers("a").tolist() == pytest.approx(values, rel=1e-7, abs=0, nan_ok=True)


@given(
    st.lists(st.datetimes(datetime.datetime(1941, 1, 1), datetime.datetime(2039, 1, 1)), max_size=5),
    st.sampled_from(
        ["%Y-%m-%d %H:%M", "%d/%m/%Y %H:%M:00", "%m/%d/%y %I:%M %p", "%A, %B %d, %Y %H:%M", "%d %b %Y, %H:%M"]
    ),
)
def test_dates_come_back_as_written(tmp_path_factory, moments, style):
    moments = [datetime.datetime(2020, 3, 25, 0, 5), *(moment.replace(second=0, microsecond=0) for moment in moments)]
    column = column_of(tmp_path_factory.mktemp("dates"), [moment.strftime(style) for moment in moments]).column("a")
    assert column.seconds.tolist() == [moment.replace(tzinfo=datetime.UTC).timestamp() for moment in moments]


def test_time_zones_are_converted(tmp_path):
    column = column_of(tmp_path, ["2024-01-01T02:30:00+02:30", "2023-12-31T19:00:00-0500"]).column("a")
    assert column.seconds.tolist() == [1704067200, 1704067200]


def test_what_is_in_doubt_names_the_key_that_settles_it(tmp_path):
    with pytest.raises(FedloomError, match=r"row 3: '1,234' in column 'a'.*data\.decimal"):
        column_of(tmp_path, ["5", "1,234"]).numbers("a")
    with pytest.raises(FedloomError, match=r"'1\.234'.*data\.decimal"):
        column_of(tmp_path, ["5", "1.234"]).numbers("a")
    assert column_of(tmp_path, ["5", "1.250"], delimiter=",").numbers("a").tolist() == [5, 1.25]
    assert column_of(tmp_path, ["5", "1,250"], decimal=",").numbers("a").tolist() == [5, 1.25]
    assert column_of(tmp_path, ["5", "1,250"], decimal=".").numbers("a").tolist() == [5, 1250]
    with pytest.raises(FedloomError, match=r"row 2: '01/02/1970'.*data\.day_first"):
        column_of(tmp_path, ["01/02/1970"]).numbers("a")
    assert [column_of(tmp_path, ["01/02/1970"], day_first=first).numbers("a")[0, 0] for first in (True, False)] == [
        31,
        1,
    ]


def test_codes_and_grades_stay_text(tmp_path):
    assert column_of(tmp_path, ["007", "7", "10"]).column("a").names == ["007", "7", "10"]
    assert column_of(tmp_path, ["2", "3", "4", "5more"] * 25).column("a").problem is None
    assert isinstance(column_of(tmp_path, ["1.2.3", "1.4.10"]).column("a"), Text)
    assert isinstance(column_of(tmp_path, ["1.2.2003", "1.4.2010"]).column("a"), Dates)


def test_own_marks_for_a_gap(tmp_path):
    values = column_of(tmp_path, ["1", "-999", "refused"], missing=[-999, "Refused"]).numbers("a")
    assert np.isnan(values).tolist() == [False, True, True]


def test_late_surprises_in_a_long_file_keep_every_row_and_its_number(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 256)
    rows = [f"{n},{n},{n}\n" + "\n" * (n == 50) + " \n" * (n == 90) for n in range(1, 400)]
    (path := tmp_path / "t.csv").write_text("Title\n\nplain,code,spoilt\n" + "".join(rows) + "400,007,oops\n")
    table = read(path)
    assert table.numbers("plain").tolist() == list(range(1, 401))
    assert table.column("code").values().tolist() == [*map(str, range(1, 400)), "007"]
    with pytest.raises(FedloomError, match=r"t\.csv, row 405: 'oops' in column 'spoilt'"):
        table.numbers("spoilt")


def spoilt(row, text):
    return "\n".join([HEADER, *LINES[: row - 2], text, *LINES[row - 1 :]])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", spoilt(30, "1,2,3"), "t.csv, row 30: it has 3 values, but the header has 8"),
        ("t.csv", spoilt(121, "01234"), "t.csv, row 121: it has 1 values"),
        ("t.csv", spoilt(7, LINES[0] + ",x"), "row 7: it has 9 values"),
        ("t.csv", spoilt(9, "x,old,1,1,2024-01-01,Köln,True,well"), "row 9: 'old' in column 'age' is not a number"),
        ("t.csv", spoilt(9, "x,inf,1,1,2024-01-01,Köln,True,well"), "row 9: column 'age' holds infinity"),
        (
            "t.csv",
            spoilt(9, "x,1,1,1,2024-02-30,Köln,True,well"),
            "row 9: '2024-02-30' in column 'visit date' is not a date",
        ),
        (
            "t.csv",
            "a,b,y\n" + "1,2,x\n3,4,z\n" * 9 + '1,2,"x\n' + "3,4,z\n" * 5,
            "row 20: a quote in column 'y' is never",
        ),
        ("t.csv", "\n".join(LINES), r"seems to have no header.*data\.header_row = 0"),
        ("t.csv", "Age,age ,y\n1,2,3\n", "columns named 'Age' and 'age'"),
        ("t.csv", HEADER, "has a header but no rows"),
        ("t.csv", "", "is empty"),
        ("t.csv", "a,b\n1,2\n", "Set data.label to one of: a, b"),
        ("t.csv", ",".join(map(str, range(100_001))), "the limit is 100,000"),
        ("t.csv.gz", gzip.compress(TEXT.encode())[:-99], "damaged or cut short"),
        ("t.jsonl", '{"a": 1}\n{"a": 2}\n{"a": \n', "line 3: not valid JSON"),
        ("t.json", "[" * 100_000, "nested too deeply"),
        ("t.json", json.dumps([[1, 2]]), "row 1: each row should be an object"),
        ("t.xlsx", "text", "not a readable workbook"),
        ("t.parquet", "text", "not a readable Parquet file"),
        ("t.npz", "text", "not a readable npz file"),
        ("t.docx", "text", "not of a type that fedloom reads"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_names_the_file_and_row(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(FedloomError, match=message):
        run(JOB, train=tmp_path / name)


def test_an_unseen_label_names_its_row(tmp_path):
    (tmp_path / "test.csv").write_text(spoilt(4, LINES[0].rpartition(",")[0] + ",unwell"))
    with pytest.raises(FedloomError, match=r"test\.csv, row 4: the label 'unwell' is not a class"):
        run(JOB, train=FRAME, test=tmp_path / "test.csv")


def test_a_file_that_unpacks_without_end_is_refused(tmp_path):
    np.savez_compressed(tmp_path / "t.npz", x=np.zeros((200, 1 << 20), np.uint8), y=np.zeros(200))
    (tmp_path / "t.json.gz").write_bytes(gzip.compress(b" " * (200 << 20), 6))
    for name in ("t.npz", "t.json.gz"):
        with pytest.raises(FedloomError, match="unpacks to more than the limit"):
            read(tmp_path / name)


def test_an_npz_file_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "t.npz", x=np.array([{}, {}], object), y=np.arange(2))
    with pytest.raises(FedloomError, match="not a readable npz file"):
        read(tmp_path / "t.npz")


def test_several_sheets_need_a_choice(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "t.xlsx") as book:
        FRAME.to_excel(book, sheet_name="2023", index=False)
        FRAME[:9].to_excel(book, sheet_name="2024", index=False)
    with pytest.raises(FedloomError, match=r"Set data\.sheet to one of: 2023, 2024"):
        read(path)
    assert len(read(path, sheet=2024)) == 9


def test_skipped_rows_are_reported(tmp_path, caplog):
    (tmp_path / "t.csv").write_text(f"Ward report\n{TEXT}Total,6000,,,,,,\n")
    assert len(read(tmp_path / "t.csv")) == 120
    assert "row 123: skipped 'Total'" in caplog.text and "row 2 is taken as the header" in caplog.text


def test_json_with_nested_objects_and_vectors(tmp_path):
    rows = [{"person": {"age": n}, "embedding": [n, 0.5], "y": n % 2} for n in range(3)]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    table = read(tmp_path / "t.jsonl")
    assert table.numbers("person.age").tolist() == [0, 1, 2] and table.numbers("embedding")[2].tolist() == [2, 0.5]


def test_a_hugging_face_data_set(tmp_path, clean, monkeypatch):
    # Not through the environment, which the hub's client reads once for the whole process.
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    (tmp_path / "ward").mkdir()
    FRAME.to_parquet(tmp_path / "ward" / "train.parquet")
    patients(30, seed=1).to_parquet(tmp_path / "ward" / "test.parquet")
    name = f"hf:{tmp_path / 'ward'}"
    assert sha(run(JOB, train=name)) == clean
    assert run(JOB, train=name, test=name).summary["rows"] == {"train": 120, "test": 30}
    with pytest.raises(FedloomError, match="Cannot load"):
        run(JOB, train=f"{name}@nothing")


@pytest.mark.parametrize("footer", ["Total (n=9),45,90", "All patients,45,90", ",45,90", "Mean,5,10\nSD,2.7,5.5"])
def test_a_summary_row_is_not_data(tmp_path, footer, caplog):
    (tmp_path / "t.csv").write_text("sex,age,y\n" + "".join(f"m,{n},{2 * n}\n" for n in range(1, 10)) + footer)
    assert read(tmp_path / "t.csv").numbers("age").tolist() == list(range(1, 10)) and "skipped" in caplog.text


def test_a_table_of_words_without_a_header_is_noticed(tmp_path):
    (tmp_path / "t.csv").write_text("red,big,yes\nblue,big,no\nred,small,no\nblue,small,yes\n" * 9)
    with pytest.raises(FedloomError, match="no header"):
        read(tmp_path / "t.csv")
    assert len(read(tmp_path / "t.csv", header_row=0)) == 36


def test_measurements_below_a_limit_do_not_turn_a_column_into_names(tmp_path):
    with pytest.raises(FedloomError, match="'<5' in column 'a' is not a number"):
        column_of(tmp_path, ["<5"] * 50 + [str(7 + n % 10) for n in range(70)]).numbers("a")
