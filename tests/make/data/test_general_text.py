"""The general text: its rows, and when a run uses it."""

import json
from collections import Counter
from importlib.resources import files

import pytest
import torch
import transformers as tf
from support import exports, models
from support.runs import recipe
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel

from hf_quant_plugin import HfQuantError, quantize
from hf_quant_plugin.errors import DataError
from hf_quant_plugin.make.calibration import runner
from hf_quant_plugin.make.data.general_text import general_rows
from hf_quant_plugin.make.data.rows import render_chat

pytestmark = pytest.mark.filterwarnings("ignore::hf_quant_plugin.FallbackWarning")
LINES = files("hf_quant_plugin.make.data").joinpath("general_text.jsonl").read_bytes().splitlines()
DOCUMENTS = list(map(json.loads, LINES))
TEXTS = [f"The text number {number} is about the weather." for number in range(10)]


@pytest.fixture
def tokenizer():
    return exports.tokenizer("llama-bpe")


@pytest.fixture
def model(tokenizer):
    return models.tiny(vocab_size=len(tokenizer), num_hidden_layers=1, max_position_embeddings=4096)


def calibration_of(model, tokenizer, *args, **options):
    return quantize(model, *args, tokenizer=tokenizer, progress=False, **{"max_length": 32, **options}).data


def test_eight_rows_have_every_kind_of_text():
    assert {document["kind"] for document in DOCUMENTS[:8]} == {document["kind"] for document in DOCUMENTS}


def test_the_text_is_none_of_the_passages_that_models_are_measured_on():
    words = files("hf_quant_plugin.make.evaluation").joinpath("passages.txt").read_text("utf-8").split()
    everything = " ".join(" ".join(document.get("text") or str(document) for document in DOCUMENTS).split())
    assert not [start for start in range(len(words) - 12) if " ".join(words[start : start + 12]) in everything]


def test_rows_start_with_the_documents_in_the_models_template(model, tokenizer):
    chat, prose = (row["input_ids"][0].tolist() for row in general_rows(model, tokenizer, 2, 40))
    assert prose == tokenizer(DOCUMENTS[1]["text"])["input_ids"][:40]
    rendered = tokenizer.apply_chat_template(DOCUMENTS[0]["messages"], tokenize=False)
    assert chat == tokenizer(rendered.removeprefix(tokenizer.bos_token))["input_ids"][:40]


def test_no_token_is_used_twice_whatever_the_length_of_the_rows(model, tokenizer):
    def everything(length):
        rows = [row["input_ids"][0].tolist() for row in general_rows(model, tokenizer, 10**6, length)]
        assert {len(row) for row in rows[:-1]} == {length}
        return Counter(token for row in rows for token in row[1:])

    assert everything(300) == everything(4096)


@pytest.mark.parametrize(
    "template", [None, "{{ raise_exception('no') }}", "{% for m in messages %}{{ m.content }}{% endfor %}"]
)
def test_tool_calls_survive_a_template_that_has_no_place_for_them(model, tokenizer, template):
    tokenizer.chat_template = template
    index = next(index for index, document in enumerate(DOCUMENTS) if "tools" in document)
    row = general_rows(model, tokenizer, index + 1, 1500)[index]["input_ids"][0]
    call = next(turn for turn in DOCUMENTS[index]["messages"] if "tool_calls" in turn)["tool_calls"][0]
    assert json.dumps(call["function"]) in tokenizer.decode(row)


def test_a_template_gets_the_same_date_on_any_day(tokenizer):
    tokenizer.chat_template = "{{ strftime_now('%Y-%m-%d') }}"
    assert render_chat(tokenizer, [{"role": "user", "content": "Hi"}]) == "2026-01-15"


def test_without_a_data_set_nothing_is_generated(model, tokenizer, monkeypatch):
    monkeypatch.setattr(runner, "generate_rows", lambda *_: pytest.fail("the model wrote text"))
    data = calibration_of(model, tokenizer)
    assert (data.source, data.rows, data.tokens) == ("general", 32, 32 * 32)


def test_an_encoder_needs_no_data_set(tokenizer):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    assert (
        calibration_of(tf.BertModel(tf.BertConfig(vocab_size=len(tokenizer), **sizes)), tokenizer).source == "general"
    )


def test_a_model_whose_tokenizer_reads_no_language_writes_its_own_text(model):
    backend = Tokenizer(WordLevel({"<unk>": 0, "A": 1, "C": 2, "G": 3, "T": 4}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    genes = tf.TokenizersBackend(tokenizer_object=backend, unk_token="<unk>")
    assert calibration_of(model, genes, num_samples=2).source == "self-written"


@pytest.mark.parametrize(
    ("given", "options", "rows", "general"),
    [
        (None, {}, 20, 10),
        (None, {"num_samples": 7}, 7, 3),
        (None, {"num_samples": 1}, 1, 0),
        (None, {"bits": 9}, 20, 10),
        (None, {"method": "gptq"}, 20, 10),
        (None, {"general_text": False}, 10, 0),
        (recipe("GPTQModifier"), {}, 10, 0),
        (recipe("GPTQModifier"), {"general_text": True}, 20, 10),
    ],
)
def test_presets_and_sizes_add_general_rows_and_recipe_files_do_not(model, tokenizer, given, options, rows, general):
    report = quantize(model, given, dataset=TEXTS, tokenizer=tokenizer, progress=False, **options)
    assert (report.data.rows, report.data.general_rows) == (rows, general)
    assert any("--no-general-text" in note for note in report.notes) == bool(general)


@pytest.mark.parametrize(
    ("given", "options", "reads_data"),
    [
        ("W8A16", {}, False),
        (None, {"bits": 30}, False),
        ("W8A16", {"num_samples": 2}, True),
        ("W8A16", {"method": "realign"}, True),
        ("W8A16", {"embedding_bits": 4}, True),
        ("W8A8", {}, True),
        (None, {"bits": 7}, True),
    ],
)
def test_8_bit_groups_read_no_data_unless_an_option_asks_for_it(model, tokenizer, given, options, reads_data):
    assert (calibration_of(model, tokenizer, given, max_length=8, **options) is not None) == reads_data


def test_general_text_that_cannot_be_had_or_is_all_there_is_is_an_error(model):
    with pytest.raises(DataError, match="--general-text"):
        quantize(model, dataset=torch.ones(4, 8, dtype=torch.long), general_text=True)
    with pytest.raises(HfQuantError, match="give a dataset"):
        quantize(model, general_text=False)
