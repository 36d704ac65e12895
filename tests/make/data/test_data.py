"""Every form of calibration data gives the tokens that it holds."""

import csv
import gzip
import json

import datasets
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import models
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from hf_quant_plugin import DataError, quantize
from hf_quant_plugin.make.data import text_files
from hf_quant_plugin.make.data.records import records
from hf_quant_plugin.make.data.rows import read_rows
from hf_quant_plugin.make.options import Options

TEXTS = ['one, "two"; three', "café one", "three two one two"]
WORDS = ["?", "one", "two", "three", "café", ",", '"', '";', "user", "assistant", ":"]
CHAT = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}]
MODEL = models.tiny(num_hidden_layers=1, max_position_embeddings=64)


def make_tokenizer(template="{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}"):
    core = Tokenizer(WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)


TOKENIZER = make_tokenizer()
EXPECTED = TOKENIZER(TEXTS).input_ids


def read(dataset, tokenizer=TOKENIZER, notes=None, **options):
    rows = read_rows(MODEL, Options(dataset, **options), tokenizer, [] if notes is None else notes)
    return [row["input_ids"][0].tolist() for row in rows]


@pytest.mark.parametrize(
    "dataset",
    [
        TEXTS,
        ["", *TEXTS, "  ", None],
        {"text": TEXTS},
        [{"id": "a", " Text ": text} for text in TEXTS],
        EXPECTED,
        [torch.tensor(ids) for ids in EXPECTED],
        [dict(TOKENIZER(text, return_tensors="pt")) for text in TEXTS],
        {
            "input_ids": torch.tensor([[0] * (9 - len(ids)) + ids for ids in EXPECTED]),
            "attention_mask": torch.tensor([[0] * (9 - len(ids)) + [1] * len(ids) for ids in EXPECTED]),
        },
        datasets.Dataset.from_dict({"text": TEXTS}),
        datasets.Dataset.from_dict({"input_ids": EXPECTED, "labels": EXPECTED}),
        datasets.DatasetDict(
            test=datasets.Dataset.from_dict({"text": ["two"]}), train=datasets.Dataset.from_dict({"text": TEXTS})
        ),
    ],
    ids=range(11),
)
def test_forms_in_memory(dataset):
    assert read(dataset) == EXPECTED


def write_table(file, delimiter):
    csv.writer(file, delimiter=delimiter).writerows([["id", "text"], [], *enumerate(TEXTS)])


WRITERS = {
    "a.jsonl": lambda file: file.writelines(
        json.dumps({"text": text}, ensure_ascii=False) + "\r\n\r\n" for text in TEXTS
    ),
    "a.json": lambda file: json.dump([{"text": text} for text in TEXTS], file, indent=2, ensure_ascii=False),
    "lines.json": lambda file: file.writelines(json.dumps({"text": text}) + "\n" for text in TEXTS),
    "wrapped.json": lambda file: json.dump({"version": "1", "data": TEXTS}, file),
    "a.txt": lambda file: file.write("\r\n\r\n".join(TEXTS)),
    "comma.csv": lambda file: write_table(file, ","),
    "semicolon.CSV": lambda file: write_table(file, ";"),
    "titled.csv": lambda file: (file.write("My export\n# made, by hand\n\n"), write_table(file, ";")),
    "a.tsv": lambda file: write_table(file, "\t"),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("name", WRITERS)
def test_files(name, encoding, tmp_path):
    with (tmp_path / name).open("w", encoding=encoding, newline="") as file:
        WRITERS[name](file)
    assert read(tmp_path / name) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("shift", range(4))
def test_the_encoding_is_told_from_whole_characters(encoding, shift, tmp_path, monkeypatch):
    lines = ["a" * shift + "The weather is fine today, and we are glad of it."] + ["Merci 😊, c'est très bien"] * 20
    (tmp_path / "a.txt").write_text("\n".join(lines), encoding)
    for size in range(200, 300, 4):
        monkeypatch.setattr(text_files, "_SAMPLE_BYTES", size)
        assert list(records(tmp_path / "a.txt", [])) == lines


@given(st.lists(st.text('ab ,;"\n', min_size=1).filter(lambda text: text[0] != " "), max_size=5))
def test_a_table_gives_what_the_csv_module_wrote(tmp_path_factory, texts):
    with (path := tmp_path_factory.mktemp("table") / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["id", "text"], *enumerate(texts)])
    assert [row["text"] for row in records(path, [])] == texts


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("😊 -Encoding.", "utf-8"), ("Ã© \x1b[0m!", "utf-8"), ("“it’s” – 5€ † |", "cp1252"), ("(`a`, *b*, ", "utf-16-be")],  # noqa: RUF001
)
def test_text_of_many_symbols_keeps_its_encoding(text, encoding, tmp_path):
    (tmp_path / "a.txt").write_text(text + "\n", encoding)
    assert list(records(tmp_path / "a.txt", notes := [])) == [text]
    assert bool(notes) == (encoding == "cp1252")


def test_long_fields_and_stray_quotes_are_read(tmp_path):
    limit, long = csv.field_size_limit(), "one\n" * 50_000
    (tmp_path / "a.csv").write_text(f'id,text\n1,"{long}"\n2,"two" three\n3,5" disk\n')
    assert [row["text"] for row in records(tmp_path / "a.csv", [])] == [long, "two three", '5" disk']
    assert csv.field_size_limit() == limit < len(long)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json", "a.csv"])
def test_a_line_is_bounded_and_read_only_if_used(name, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_ROW", 100)
    monkeypatch.setattr(text_files, "MAX_JSON_LINE", 100)
    (tmp_path / name).write_text('"text"\n' + '"one"\n' * 9 + "two " * 26)
    assert len(read(tmp_path / name, num_samples=3)) == 3
    with pytest.raises(DataError, match=r"Line 11.*longer than 100 characters"):
        read(tmp_path / name)


def test_parquet_gzip_and_folders(tmp_path):
    table = datasets.Dataset.from_dict({"text": TEXTS})
    table.to_parquet(tmp_path / "repo" / "train.parquet")
    table.save_to_disk(str(tmp_path / "saved"))
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress("\n".join(TEXTS).encode()))
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(json.dumps(TEXTS).encode()))
    for name in ("repo/train.parquet", "repo", "saved", "a.txt.gz", "a.json.gz"):
        assert read(str(tmp_path / name)) == EXPECTED


def test_a_hub_id_is_streamed_through_datasets(monkeypatch):
    calls = []

    def load_dataset(*args, **kwargs):
        calls.append((args, kwargs))
        return datasets.Dataset.from_dict({"text": TEXTS}).to_iterable_dataset()

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read("team/chats:en:test") == EXPECTED
    assert calls == [(("team/chats", "en"), {"split": "test", "streaming": True})]


@pytest.mark.parametrize(
    "record",
    [
        CHAT,
        {"messages": CHAT, "text": "three"},
        {"dialog": json.dumps(CHAT)},
        {"conversations": [{"from": "human", "value": "one"}, {"from": "gpt", "value": "two"}]},
        {"instruction": "one", "input": "", "output": "two"},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
    ],
)
def test_chats_get_the_template(record):
    assert read([record]) == [TOKENIZER("user: one assistant: two").input_ids]


def test_guesses_are_noted():
    notes = []
    assert read([{"url": "x", "passage": text} for text in TEXTS], notes=notes) == EXPECTED
    assert read([CHAT], make_tokenizer(None), notes) == [[1, 2]]
    assert "'passage'" in notes[0]
    assert "no chat template" in notes[1]


def test_rows_are_taken_in_order_and_cut():
    rows = [[n] * 100 for n in range(20)]
    assert read(rows, num_samples=2, max_length=3) == [[0] * 3, [1] * 3]
    assert len(read(rows)[0]) == 64  # all the positions that the model has
    shuffled = read(rows, shuffle=True, seed=1)
    assert shuffled == read(rows, shuffle=True, seed=1) != sorted(shuffled) == read(rows)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent.jsonl", None, "does not exist"),
        ("a.xlsx", "", "must end in"),
        ("a.jsonl", "", "no rows"),
        ("a.jsonl", '{"text": "one"}\n{"text": ', "Line 2"),
        ("a.jsonl", '{"score": 1}\n', "'score'.*--text-column"),
        ("a.csv", "id,text\n1,one,two\n", "Line 2.*more fields"),
        ("a.csv", "id,day\n1,2024-01-02\n", "'day'.*--text-column"),
        ("a.csv", '\ntitle\ntext\none\n"two\nthree\n', "Line 5.*quote that is not closed"),
        ("a.csv", 'id,text\n1,"one\n2,"two"\n3,three\n', "Line 2.*quote that is not closed"),
        ("a.csv", 'text\none\n"two', "Line 3.*quote that is not closed"),
        ("a.json", '\n[\n\n"one"\n"two"]', "line 5"),
        ("a.parquet", "junk", "cannot be read"),
    ],
)
def test_bad_files_are_named(name, content, message, tmp_path):
    if content is not None:
        (tmp_path / name).write_text(content)
    with pytest.raises(DataError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [(TEXTS, "no tokenizer"), ([[5, 9999]], "9999"), ([torch.ones(4)], "whole numbers"), (7, "not a int")],
)
def test_bad_data_is_named(dataset, message):
    with pytest.raises(DataError, match=message):
        quantize(MODEL, dataset=dataset)
