"""Texts, tags and answers reach the model as they were written, from every format."""

import gzip
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet
from support import patients, read

from fedloom import FedloomError
from fedloom.data.answers import gold_answers
from fedloom.data.labels import split_by_label
from fedloom.data.memory import inputs_from_memory
from fedloom.data.reading import Options
from fedloom.data.roles import UnknownLabel, assign_roles
from fedloom.data.sources import load_files, load_objects
from fedloom.data.table import HOLDER
from fedloom.data.writing import write_parquet
from fedloom.job.schema import Data

WORDS = [("Anna", "lives", "in", "New", "York"), ("#", "1", "#fan", '"', "NA")]
TAGS = [("B-PER", "O", "O", "B-LOC", "I-LOC"), ("O", "O", "B-ORG", "O", "O")]
CONTEXT = " Cafe\u0301 \U0001f600 opened in 1,200 at the party of Art. "
STORY = "the quick brown fox jumps over a lazy dog and runs far away from home"
ODD = ["NA", "null", "-", "007", "1,200", "01/02/2024", "cat.png", '"quoted"', "  e\u0301 ", "a,b\nc", "Total"]


def written(folder, name, text):
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return path


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def settled(table, **settings):
    data = assign_roles(Data(**settings), table, None, keep_order=False)
    return data, split_by_label(table, data, Options(data))[0]


def sentences(count=40, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(STORY.split(), 8)) for _ in range(count)]


def conll(line, above="", gap="\n"):
    blocks = [
        above + "".join(line.format(i=i + 1, z=i, w=w, t=t) + "\n" for i, (w, t) in enumerate(zip(*pair, strict=True)))
        for pair in zip(WORDS, TAGS, strict=True)
    ]
    return gap.join(blocks)


@pytest.mark.parametrize(
    ("name", "text", "task"),
    [
        ("a.conll", conll("{w}\t{t}", gap="\t\n"), None),
        ("a.conll.gz", "\ufeff" + conll("{w}  {t} ", gap=" \n\n").replace("\n", "\r\n"), None),
        ("a.txt", "-DOCSTART- -X- -X- O\n\n" + conll("{w} NN B-NP {t}"), None),
        ("a.tsv", conll("{i}\t{w}\t{t}\tO", above="#\thttp://example.org\t[2009-10-17]\n"), None),
        ("a.tsv", "word\ttag\n" + conll("{w}\t{t}"), "sequence-tagging"),
        ("a.annotated", conll("{w}\t{t}", above="# a remark of mine\n"), "sequence-tagging"),
        ("a.conll", conll("{w} _ _ {t}", above="# id 1f\tdomain=en\n"), None),
        ("a.conllup", "# global.columns = ID FORM UPOS NE\n" + conll("{i}\t{w}\tX\t{t}", above="# text = a\n"), None),
    ],
)
def test_the_relatives_of_conll_give_the_same_sentences(tmp_path, name, text, task):
    data, table = settled(read(written(tmp_path, name, text), task=task), task=task)
    assert (data.task, data.input, data.label) == ("sequence-tagging", ["tokens"], "tags")
    assert (table.lists("tokens"), table.lists("tags")) == (WORDS, TAGS)


def test_conllu_gives_its_words_and_any_column_as_the_label(tmp_path):
    rows = [
        ("1-2", "del", "_", "_"),
        ("1", "de", "ADP", "case"),
        ("2", "el mar", "NOUN", "root"),
        ("2.1", "x", "X", "_"),
    ]
    text = "# sent_id = 1\n" + "".join(f"{i}\t{w}\t_\t{pos}\t_\t_\t0\t{rel}\t_\t_\n" for i, w, pos, rel in rows)
    path = written(tmp_path, "a.conllu", text)
    assert read(path).lists("tokens") == [("de", "el mar")] and read(path).lists("tags") == [("ADP", "NOUN")]
    for label in ("DEPREL", "8"):
        data, table = settled(read(path, label=label), label=label)
        assert table.lists(data.label) == [("case", "root")]


def test_ontonotes_brackets_become_tags(tmp_path):
    marks = ["(PER)", "*", "*", "(LOC*", "*)"]
    lines = [
        f"bc/a  0  {i}  {w}  NN  *  -  -  -  -  {m}  (V*)  -"
        for i, (w, m) in enumerate(zip(WORDS[0], marks, strict=True))
    ]
    text = "\n".join(["#begin document (bc/a); part 000", *lines, "", "bc/a 0 0 Yes UH * - - - - * -", "#end document"])
    table = read(written(tmp_path, "a.v4_gold_conll", text))
    assert (table.lists("tokens"), table.lists("tags")) == ([WORDS[0], ("Yes",)], [TAGS[0], ("O",)])


def test_faults_in_tagged_rows_are_named(tmp_path):
    with pytest.raises(FedloomError, match=r"a.conll, line 9: '#fan' has 1 of the 2 columns"):
        read(written(tmp_path, "a.conll", conll("{w}\t{t}").replace("#fan\tB-ORG", "#fan")))
    rows = [{"tokens": WORDS[0], "tags": TAGS[0]}] * 2 + [{"tokens": WORDS[1], "tags": TAGS[1][1:]}]
    with pytest.raises(FedloomError, match=r"a.jsonl, row 3: it has 5 words in 'tokens' but 4 tags"):
        settled(read(written(tmp_path, "a.jsonl", json_lines(rows))))


def test_tables_hold_words_and_tags_in_many_ways(tmp_path):
    names = sorted({tag for row in TAGS for tag in row})
    codes = [[names.index(tag) for tag in row] for row in TAGS]
    features = {"ner_tags": {"feature": {"names": names, "_type": "ClassLabel"}, "_type": "Sequence"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    parquet.write_table(pa.table({"tokens": WORDS, "ner_tags": codes}, metadata=metadata), tmp_path / "a.parquet")
    pd.read_parquet(tmp_path / "a.parquet").to_csv(tmp_path / "numpy.csv", index=False)
    pd.DataFrame({"tokens": map(list, WORDS), "ner_tags": map(list, TAGS)}).to_csv(tmp_path / "lists.csv")
    pd.DataFrame({"tokens": map(" ".join, WORDS), "ner_tags": map(" ".join, TAGS)}).to_csv(tmp_path / "spaces.csv")
    pd.DataFrame({"tokens": WORDS, "ner_tags": codes}).to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    for path in tmp_path.iterdir():
        classes = names if path.name in ("numpy.csv", "a.jsonl") else None
        data, table = settled(read(path), classes=classes)
        assert (data.task, data.input, data.label) == ("sequence-tagging", ["tokens"], "ner_tags"), path.name
        assert (table.lists("tokens"), table.lists("ner_tags")) == (WORDS, TAGS), path.name


def squad(answers, **more):
    entries = [{"id": f"q{n}", "question": "When?", "answers": own, **more} for n, own in enumerate(answers)]
    return json.dumps({"version": "2", "data": [{"title": "T", "paragraphs": [{"context": CONTEXT, "qas": entries}]}]})


def gold(path, **settings):
    data, table = settled(read(path, **settings), **settings)
    assert (data.task, data.input) == ("question-answering", ["question", "context"])
    assert set(table.texts("context")) == {CONTEXT}
    return gold_answers(table, "context", data.label)


def test_answers_are_the_same_in_every_layout_and_written_back(tmp_path):
    start = CONTEXT.index("1,200")
    expected = [[("1,200", start)], []]
    listed = [[{"text": "1,200", "answer_start": start}], []]
    frame = pd.DataFrame({"context": CONTEXT, "question": ["When?", "Who?"]})
    nested = frame.assign(answers=[{"text": ["1,200"], "answer_start": [start]}, {"text": [], "answer_start": []}])
    written(tmp_path, "squad.json.gz", squad(listed))
    nested.to_json(tmp_path / "struct.jsonl", orient="records", lines=True)
    nested.to_parquet(tmp_path / "struct.parquet")
    nested.to_csv(tmp_path / "struct.csv")
    pd.read_parquet(tmp_path / "struct.parquet").to_csv(tmp_path / "numpy.csv")
    frame.assign(answers=listed).to_json(tmp_path / "listed.json", orient="records")
    frame.assign(answers=listed).to_parquet(tmp_path / "listed.parquet")
    frame.assign(answers=["1,200", None], answer_start=[start, None]).to_csv(tmp_path / "flat.csv")
    frame.assign(answers=["1,200", None]).to_csv(tmp_path / "bare.csv")
    write_parquet(tmp_path / "back.parquet", read(tmp_path / "squad.json.gz"), ["question", "context", "answers"])
    for path in tmp_path.iterdir():
        assert gold(path, task="question-answering") == expected, path.name
    assert gold(tmp_path / "struct.jsonl") == expected
    assert gold(tmp_path, task="question-answering") == expected * 10


def test_an_answer_without_an_offset_is_found_as_a_word(tmp_path, caplog):
    rows = [{"question": "Who?", "context": CONTEXT, "answer": answer} for answer in ("art", "the party", "never")]
    found = gold(written(tmp_path, "a.jsonl", json_lines(rows)))
    assert found == [[("Art", CONTEXT.index("Art"))], [("the party", CONTEXT.index("the"))], [("never", -1)]]
    assert "row 3: the answer 'never' is not in the context" in caplog.text


def test_mrqa_spans_are_inclusive_and_aliases_are_kept(tmp_path):
    start = CONTEXT.index("Art")
    detected = [{"text": "ART", "char_spans": [[start, start + 2]]}]
    entry = {"qid": "x", "question": "Whose?", "answers": ["Arthur", "ART"], "detected_answers": detected}
    lines = [{"header": {"dataset": "NewsQA", "split": "train"}}, {"context": CONTEXT, "qas": [entry]}]
    path = written(tmp_path, "a.jsonl.gz", json_lines(lines))
    assert gold(path) == [[("Art", start), ("Arthur", -1)]] and read(path).texts("source") == ["NewsQA"]


def test_a_wrong_offset_is_explained(tmp_path):
    start = CONTEXT.index("party")
    path = written(tmp_path, "a.json", squad([[], [{"text": "party", "answer_start": start + 1}]]))
    with pytest.raises(FedloomError, match=rf"a.json, question q1: .* has 'arty '. It occurs at {start}\."):
        gold(path)
    with pytest.raises(FedloomError, match=r"b.json, record 1: 'question' is missing"):
        read(written(tmp_path, "b.json", squad([[]]).replace('"question"', '"query"')))


@pytest.mark.parametrize("named", [{}, {"input": "a", "label": "b"}])
@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet"])
def test_free_text_is_neither_tidied_nor_dropped(tmp_path, suffix, named):
    frame, path = pd.DataFrame({"a": ODD, "b": ODD, "id": range(len(ODD))}), tmp_path / f"rows.{suffix}"
    if suffix.endswith("sv"):
        frame.to_csv(path, index=False, sep="," if suffix == "csv" else "\t")
    else:
        frame.to_parquet(path) if suffix == "parquet" else frame.to_json(path, orient="records", lines=True)
    _, table = settled(read(path, task="seq2seq", **named), task="seq2seq", **named)
    assert table.texts("a") == table.texts("b") == ODD


@pytest.mark.parametrize("task", [None, "text-classification"])
def test_texts_that_look_like_faults_of_a_table_are_kept(tmp_path, task):
    texts = [*sentences(), "Well, then\nwe go, at last", "Average: it was fine"]
    pd.DataFrame({"text": texts, "label": ["a", "b"] * 21, "user": "u"}).to_csv(tmp_path / "a.csv", index=False)
    assert read(tmp_path / "a.csv", task=task).texts("text") == texts
    texts = [*sentences(), '"Never" she said', '"and so on', "to the end"]
    path = written(tmp_path, "a.tsv", "text\tlabel\n" + "".join(f"{text}\ta\n" for text in texts))
    assert read(path, task=task).texts("text") == texts


def test_an_open_quote_or_a_missing_header_is_still_refused(tmp_path):
    rows = [f"u,{text},a\n" for text in sentences()]
    rows[5], rows[8] = 'u,"it began,a\n', 'u,it ended",a\n'
    with pytest.raises(FedloomError, match="row 7: a quote"):
        read(written(tmp_path, "a.csv", "user,text,label\n" + "".join(rows)), task="text-classification")
    with pytest.raises(FedloomError, match="no header"):
        read(written(tmp_path, "b.tsv", "".join(f"ham\t{text}\n" for text in sentences())))


def test_half_an_emoji_and_nul_keep_their_place(tmp_path):
    path = written(tmp_path, "a.jsonl", json_lines([{"text": "a\ud83d b\0c \U0001f600", "words": ["\udc00"]}]))
    table = read(path, task="language-modeling")
    assert table.texts("text") == ["a\ufffd b\0c \U0001f600"] and table.lists("words") == [("\ufffd",)]


@pytest.mark.parametrize(
    "names", [("train.de", "train.en"), ("a.target.gz", "a.source.gz"), ("tgt-a.txt", "src-a.txt")]
)
def test_parallel_files_are_one_table(tmp_path, names):
    source, target = names if names[0].endswith("de") else names[::-1]
    written(tmp_path, source, "eins\u2028zwei\x0b\rdrei\r\n\r\nNA\r\n")
    written(tmp_path, target, "one\ntwo\n-\n\n")
    for patterns in ([tmp_path], [tmp_path / "*"], [tmp_path / name for name in names]):
        loaded = load_files("data.train", list(map(str, patterns)), Options(Data()))
        data, table = settled(loaded.table)
        assert data.task == "seq2seq" and not loaded.are_clients and loaded.digest()
        assert table.texts(data.input[0]) == ["eins\u2028zwei\x0b\rdrei", "", "NA"]
        assert table.texts(data.label) == ["one", "two", "-"]
    written(tmp_path, target, "one\n")
    with pytest.raises(FedloomError, match=f"{source} has 3 lines, but .*{target} has 1"):
        read(tmp_path)


def test_plain_text_is_lines_or_paragraphs_and_files_are_clients(tmp_path):
    lines = sentences(6)
    speeches = [f"ANNA:\n{line}" for line in lines]
    written(tmp_path, "anna.txt", "\n\n".join(speeches))
    written(tmp_path, "ben.txt.gz", "\n".join([*lines[:3], "", *lines[3:]]))
    data, table = settled(read(tmp_path))
    assert (data.task, data.input, data.label) == ("language-modeling", ["text"], "text")
    assert table.texts("text") == speeches + lines and table.text(HOLDER).counts() == {"anna": 6, "ben": 6}


def test_a_folder_for_each_class_holds_documents(tmp_path):
    for name in ("pos/1.txt", "pos/2.txt", "neg/1"):
        written(tmp_path, name, f"{name}\n\nmore\n")
    data, table = settled(read(tmp_path, task="text-classification"), task="text-classification")
    assert table.texts(data.label) == ["neg", "pos", "pos"] and table.texts(data.input[0])[0] == "neg/1\n\nmore"


def test_files_to_predict_on_need_no_label(tmp_path):
    tagging = {"task": "sequence-tagging", "input": "words", "label": "ner_tags"}
    for name, text in (("a.conll", conll("{w}")), ("a.txt", conll("{w}")), ("b.txt", "\n".join(map(" ".join, WORDS)))):
        assert read(written(tmp_path, name, text), **tagging).lists("words") == WORDS
    assert read(written(tmp_path, "c.conll", conll("{w} {t}")), **tagging).lists("ner_tags") == TAGS
    table = read(written(tmp_path, "c.de", "Ja, so\n\n12\n"), task="seq2seq", input=["history", "mr"], label="ref")
    assert table.texts("mr") == ["Ja, so", "", "12"] and table.lists("history") == [(), (), ()]
    table = read(written(tmp_path, "a.json", squad([None])), task="question-answering")
    assert table.texts("question") == ["When?"] and not table.find("answers")


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ("text label", "text-classification text label"),
        ("id review sentiment date", "text-classification review sentiment"),
        ("mr ref", "seq2seq mr ref"),
        ("target source", "seq2seq source target"),
        ("id summary dialogue", "seq2seq dialogue summary"),
        ("speaker text", "language-modeling text text"),
        ("text", "language-modeling text text"),
        ("text age label", "tabular-classification age label"),
    ],
)
def test_the_task_follows_from_the_columns(columns, expected):
    few, numbers = ["a", "b"] * 20, np.random.default_rng(0).integers(99, size=40)
    special = {"id": range(40), "label": few, "sentiment": few, "speaker": few, "date": "2024-01-31", "age": numbers}
    special["mr"] = ["name[Aromi], area[riverside]", "name[Cocum]"] * 20
    frame = pd.DataFrame({name: special.get(name, sentences(seed=len(name))) for name in columns.split()})
    data, _ = settled(load_objects("train", frame, Options(Data())).table)
    assert f"{data.task} {data.input[0]} {data.label}" == expected


def test_tables_with_a_column_of_notes_stay_tables():
    frame = patients().assign(notes=sentences(120))
    assert settled(load_objects("train", frame, Options(Data())).table)[0].task == "tabular-classification"
    with pytest.raises(UnknownLabel):
        settled(load_objects("train", frame.drop(columns="outcome"), Options(Data())).table)


def test_python_lists_are_rows():
    texts, labels = sentences(), [0, 1] * 20
    forms = [
        (texts, labels),
        [texts, labels],
        (pd.Series(texts), np.array(labels)),
        list(zip(texts, labels, strict=True)),
    ]
    for given in (*forms, [{"text": text, "label": label} for text, label in zip(texts, labels, strict=True)]):
        data, table = settled(load_objects("train", given, Options(Data())).table)
        assert data.task == "text-classification" and table.texts(data.input[0]) == texts
        assert table.texts(data.label) == ["0", "1"] * 20
    loaded = load_objects("train", {"a": (WORDS, TAGS), "b": (WORDS[:1], TAGS[:1])}, Options(Data()))
    data, table = settled(loaded.table)
    assert data.task == "sequence-tagging" and table.lists(data.label) == TAGS + TAGS[:1]
    other = load_objects("train", {"a": (WORDS, TAGS), "b": (WORDS[:1], TAGS[1:])}, Options(Data()))
    assert loaded.digest() != other.digest()
    assert settled(load_objects("train", texts, Options(Data())).table)[0].task == "language-modeling"

    options = Options(Data(task="seq2seq", input="x", label="y"))
    assert inputs_from_memory(" 1 ", "x", options).texts("x") == [" 1 "]
    assert inputs_from_memory(ODD, "x", options).texts("x") == ODD
    assert inputs_from_memory(WORDS, "x", options).lists("x") == WORDS
    options = Options(Data(task="question-answering", input=["q", "c"], label="a"))
    for rows in ([("Who?", CONTEXT)], {"q": "Who?", "c": CONTEXT}):
        assert inputs_from_memory(rows, "q", options).texts("c") == [CONTEXT]


def test_a_dialogue_gives_each_row_its_earlier_turns(tmp_path):
    rows = [(1, 2, "b", "c"), (2, 1, "x", "y"), (1, 1, "a", "b"), (2, 2, "z", "w"), (1, 3, "c", "d")]
    pd.DataFrame(rows, columns=["chat", "turn", "source", "target"]).to_csv(tmp_path / "a.csv", index=False)
    data, table = settled(read(tmp_path / "a.csv", dialogue="chat"), dialogue="chat")
    assert (data.task, data.input, data.label, data.group) == ("seq2seq", ["history", "source"], "target", "chat")
    assert table.lists("history") == [("a",), (), (), ("x", "y"), ("a", "b")]
    with pytest.raises(FedloomError, match=r"data.dialogue: .* no column 'chats'"):
        settled(read(tmp_path / "a.csv", dialogue="chats"), dialogue="chats")


def test_a_users_function_rewrites_each_row(tmp_path):
    code = written(
        tmp_path,
        "clean.py",
        "def clean(row):\n"
        "    return {'text': row['turns'][0]['say'].upper(), 'label': 6 / row['stars'] < 2, 'stars': row['stars']}\n"
        "def forget(row):\n    pass\n",
    )
    rows = [{"turns": [{"say": " 1 a"}], "stars": 5}, {"turns": [{"say": "na"}], "stars": 1}]
    settings = {"task": "text-classification", "input": "text", "preprocess": f"{code}:clean"}
    pd.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    tables = [
        read(written(tmp_path, "a.jsonl", json_lines(rows)), **settings),
        read(tmp_path / "a.parquet", **settings),
    ]
    for table in (*tables, inputs_from_memory(rows, "text", Options(Data(**settings)))):
        assert table.texts("text") == [" 1 A", "NA"] and table.texts("label") == ["True", "False"]
        assert table.numbers("stars").tolist() == [5, 1]
    with pytest.raises(FedloomError, match=r"b.jsonl, row 3: .*clean.py, line 2: ZeroDivisionError"):
        read(written(tmp_path, "b.jsonl", json_lines([*rows, rows[0] | {"stars": 0}])), **settings)
    with pytest.raises(FedloomError, match=r"row 1: .* Return the row"):
        read(tmp_path / "a.jsonl", preprocess=f"{code}:forget")


def test_a_space_after_each_comma_is_no_part_of_a_text(tmp_path):
    path = written(tmp_path, "a.csv", 'mr, ref\na\0, "b ""c"""\nd,  e\n')
    table = read(path, task="seq2seq")
    assert table.texts("mr") == ["a\0", "d"] and table.texts("ref") == ['b "c"', " e"]
