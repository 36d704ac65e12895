"""Data files as people and pandas lay them out: read whole and as meant, or refused with the cause."""

import csv
import json
from types import SimpleNamespace

import datasets
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import models
from support.hub import byte_tokenizer

from hf_quant_plugin import DataError, HfQuantError, quantize
from hf_quant_plugin.make.data.records import records
from hf_quant_plugin.make.data.rows import read_rows
from hf_quant_plugin.make.options import Options

TEXTS = [f"The harbour opens at {hour}, and closes at dusk,as ever." for hour in range(12)]
IDS = [f"A{number}" for number in range(12)]
MODEL, TOKENIZER = models.tiny("byte_llama", num_hidden_layers=1), byte_tokenizer()


def read(dataset, notes=None, **options):
    rows = read_rows(MODEL, Options(dataset, **options), TOKENIZER, [] if notes is None else notes)
    return [TOKENIZER.decode(row["input_ids"][0]) for row in rows]


@pytest.mark.parametrize("name", ["text", "description"])
@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table", "csv", "frame", "series"])
def test_what_pandas_writes(tmp_path, orient, name):
    frame, path = pd.DataFrame({"code": IDS, name: TEXTS}), tmp_path / ("a.csv" if orient == "csv" else "a.json")
    if orient == "csv":
        frame.to_csv(path)
    elif orient == "series":
        frame[name].to_json(path)
    elif orient != "frame":
        frame.to_json(path, orient=orient)
    assert read(frame if orient == "frame" else path) == TEXTS


@pytest.mark.parametrize(
    "document",
    [
        {"tags": ["en", "wiki"], "data": [{"text": text} for text in TEXTS]},
        {"authors": [{"name": "A. Writer"}], "rows": TEXTS},
        {"training_notes": "from the harbour", "data": TEXTS},
        {"id": IDS, "description": TEXTS},
        {"Text": TEXTS, "tags": ["en"]},
        {"train": {"text": TEXTS}, "test": {"text": ["other"]}},
        {name: {"body": text} for name, text in zip(IDS, TEXTS, strict=True)},
        [{"content": "text/html", "url": "https://example.org/" + "x" * 99, "page": text} for text in TEXTS],
    ],
    ids=range(8),
)
def test_rows_beside_other_things(tmp_path, document):
    (tmp_path / "a.json").write_text(json.dumps(document))
    assert read(tmp_path / "a.json") == TEXTS


def test_two_lists_that_could_each_be_the_data_are_refused():
    with pytest.raises(DataError, match="'first', 'second'"):
        read({"first": TEXTS, "second": TEXTS[1:]})


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ("text\n" + "\n".join(TEXTS), ""),
        ("".join(f'{name},"{text}"\n' for name, text in zip(IDS, TEXTS, strict=True)), "no header"),
        ("".join(f'"{text}"\n' for text in TEXTS), "no header"),
        ("text,text\n" + "".join(f'"{text}",\n' for text in TEXTS), ""),
    ],
    ids=["one column", "no header", "neither", "a name twice"],
)
def test_tables_lose_no_row_and_no_comma(tmp_path, content, note):
    (tmp_path / "a.csv").write_text(content)
    assert read(tmp_path / "a.csv", notes := []) == TEXTS
    assert note in " ".join(notes)


@pytest.mark.parametrize("place", range(4))
@pytest.mark.parametrize(
    ("header", "row", "odd_row"),
    [
        ("id,review", '7,"{}"', "3,code"),
        ("name;review", 'ann;"{}"', "bob;text"),
        ("review\tkind", '"{}"\tgood', "answer\tquestion"),
        ("review", '"{}"', "code"),
        (None, '7,"{}"', "3,code"),
    ],
)
def test_a_row_that_looks_like_a_header_is_a_row(tmp_path, header, row, odd_row, place):
    rows = [row.format(text) for text in TEXTS]
    rows.insert(place, odd_row)
    (tmp_path / "a.csv").write_text("\n".join(filter(None, [header, *rows])))
    assert len(list(records(tmp_path / "a.csv", []))) == len(TEXTS) + 1


@pytest.mark.parametrize(
    "title", ["My export,,", "Reviews, all of them", "My export\n\n# by hand", "Two lines\nof title\n"]
)
@pytest.mark.parametrize("columns", [["text"], ["id", "text"]])
def test_a_title_above_the_header_is_skipped_and_reported(tmp_path, title, columns):
    table = pd.DataFrame({"id": IDS, "text": TEXTS})[columns].to_csv(index=False)
    (tmp_path / "a.csv").write_text(f"{title}\n{table}")
    assert read(tmp_path / "a.csv", notes := [], text_column="text") == TEXTS
    assert "taken for a title" in notes[0]


@given(st.lists(st.text('ab ,;"\n', min_size=1).map(lambda text: "a" + text), min_size=1, max_size=5))
def test_a_single_column_gives_what_the_csv_module_wrote(tmp_path_factory, texts):
    with (path := tmp_path_factory.mktemp("table") / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["text"], *([text] for text in texts)])
    assert [row["text"] for row in records(path, [])] == texts


_KEYS = st.sampled_from(["text", "messages", "train", "data", "columns", "0", "1", "role", "input_ids", "code"])
_VALUES = st.recursive(
    st.none() | st.integers(0, 9) | st.text("ab ", max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner, max_size=3),
    max_leaves=8,
)


@given(st.lists(_VALUES, min_size=10, max_size=10))
def test_any_json_is_read_or_refused_as_data(tmp_path_factory, documents):
    for document in documents:
        (path := tmp_path_factory.getbasetemp() / "any.json").write_text(json.dumps(document))
        try:
            assert read(path)
        except DataError as error:
            assert str(error).endswith(".")


def test_a_named_column_is_used_shown_and_recorded(capsys):
    rows = [{"text": "not this one", "Kept": text} for text in TEXTS]
    assert read(rows, text_column="kept") == TEXTS
    options = {"dataset": rows, "text_column": "Kept", "tokenizer": TOKENIZER}
    report = quantize(models.tiny("byte_llama"), "SmoothQuantModifier: {}", **options)
    shown, tokens = capsys.readouterr().err, sum(map(len, TEXTS))
    assert shown.startswith(f"Data: 12 rows and {tokens} tokens from the column 'Kept'. The first row starts: 'The har")
    assert report.data.text_column == "Kept"
    assert "harbour" not in report.model_dump_json()

    with pytest.raises(DataError, match=r"no column 'body'\. Its columns are 'text', 'kept'"):
        read(rows, text_column="body")
    with pytest.raises(DataError, match="has no columns"):
        read(TEXTS, text_column="body")
    with pytest.raises(HfQuantError, match="give both"):
        Options(text_column="body")


@pytest.mark.parametrize(
    "split", ["train[:5]", "train[3:]", "train[:50%]", "train[10%:-20%]", "train[-3:]", "train[:2]+test[4:7]", "test"]
)
@pytest.mark.parametrize("config", ["", "plain:"])
def test_slices_of_a_stream_are_those_that_datasets_takes(monkeypatch, split, config):
    sizes = {"train": 37, "test": 9}

    class Stream(list):
        info = SimpleNamespace(splits={name: SimpleNamespace(num_examples=size) for name, size in sizes.items()})

    def load_dataset(repo, name, split, streaming):
        assert (repo, name, streaming) == ("team/data", config[:-1] or None, True)
        return Stream((split, row) for row in range(sizes[split]))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    parts = datasets.ReadInstruction.from_spec(split).to_absolute(sizes)
    expected = [(part.splitname, row) for part in parts for row in range(sizes[part.splitname])[part.from_ : part.to]]
    assert list(records(f"team/data:{config}{split}", [])) == expected
