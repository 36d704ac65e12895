"""Tokenizers as GGUF metadata. tests/llamacpp compares the tokens in llama.cpp."""

import gguf
import pytest
from support import exports
from support.exports import meta_model
from tokenizers import AddedToken, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE

from hf_quant_plugin.checkpoint.gguf.header import Header
from hf_quant_plugin.checkpoint.gguf.splitters import SPLITTERS
from hf_quant_plugin.errors import CheckpointError, UnsupportedError
from hf_quant_plugin.write.runtimes.llamacpp.tokenizer_metadata import add_vocabulary


def vocabulary(tokenizer, name="model", stops=None, **changes):
    header, model = Header("llama"), meta_model("llama", **changes)
    model.generation_config.eos_token_id = stops
    add_vocabulary(header, model, tokenizer, name)
    return header


@pytest.mark.parametrize("kind", exports.BYTE_LEVEL)
def test_a_byte_level_tokenizer_is_named_by_its_pipeline(kind):
    assert vocabulary(exports.tokenizer(kind)).values["tokenizer.ggml.pre"] == kind.partition(":")[0]


@pytest.mark.parametrize(
    ("kind", "step", "value", "cause"),
    [
        ("gpt-2", "normalizer", normalizers.Lowercase(), "Lowercase"),
        ("gpt-2", "pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True), "prefix space"),
        ("gpt-2", "pre_tokenizer", pre_tokenizers.ByteLevel(False, use_regex=False), "no pre-tokenizer like"),
        ("metaspace", "pre_tokenizer", pre_tokenizers.Metaspace(split=True), "Metaspace"),
        (
            "llama2",
            "post_processor",
            processors.TemplateProcessing("X X $A", special_tokens=[("X", 1)]),
            "more than one",
        ),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(kind, step, value, cause):
    tokenizer = exports.tokenizer(kind, lambda backend: setattr(backend, step, value))
    with pytest.raises(UnsupportedError, match=cause):
        vocabulary(tokenizer)


def test_only_added_tokens_may_lie_beyond_the_embedding():
    tokenizer = exports.tokenizer("gpt-2")
    rows = len(tokenizer) - 1
    assert len(vocabulary(tokenizer, vocab_size=rows).values["tokenizer.ggml.tokens"]) == rows
    with pytest.raises(UnsupportedError, match="embedding has 500 rows"):
        vocabulary(tokenizer, vocab_size=500)


def test_the_name_says_phi3_just_where_tokens_swallow_spaces():
    assert vocabulary(exports.tokenizer("phi3"), "tuned").values["general.name"] == "tuned (Phi-3)"
    assert vocabulary(exports.tokenizer("gpt-4o"), "Phi-3-like").values["general.name"] == "Phi 3-like"


def test_stop_tokens_that_find_no_place_are_reported():
    header = vocabulary(exports.tokenizer("gpt-2"), stops=[3, 5, 4, 0])
    assert [header.values[f"tokenizer.ggml.{role}_token_id"] for role in ("eos", "eot", "eom")] == [2, 5, 4]
    assert header.notes == ["llama.cpp does not stop at <unk>; pass them as stop strings."]


def test_every_splitter_has_a_tokenizer_to_test_it_with():
    assert {splitter.name for splitter in SPLITTERS} == {kind.partition(":")[0] for kind in exports.BYTE_LEVEL}


@pytest.mark.parametrize("merges", [[("a", "b")], []], ids=["reached", "unreached"])
def test_ignore_merges_may_differ_only_if_the_merges_reach_every_token(merges):
    def replace_model(backend):
        backend.model = BPE({"a": 0, "b": 1, "ab": 2}, merges, ignore_merges=True)

    tokenizer = exports.tokenizer("qwen2", replace_model)
    if merges:
        assert vocabulary(tokenizer).values["tokenizer.ggml.pre"] == "qwen2"
    else:
        with pytest.raises(UnsupportedError, match="ignore_merges = True"):
            vocabulary(tokenizer)


@pytest.mark.parametrize("kind", ["falcon", "falcon:each-digit", "deepseek-llm"])
def test_a_split_that_llama_cpp_lacks_is_refused_if_a_merge_spans_it(kind):
    steps = exports.tokenizer(kind).backend_tokenizer.pre_tokenizer
    with pytest.raises(UnsupportedError, match="splits at digits"):
        vocabulary(exports.tokenizer("gpt-2", lambda backend: setattr(backend, "pre_tokenizer", steps)))


def test_nfc_is_asked_for():
    tokenizer = exports.tokenizer("qwen2", lambda backend: setattr(backend, "normalizer", normalizers.NFC()))
    assert vocabulary(tokenizer).values["tokenizer.ggml.normalizer.nfc"] is True


def test_a_model_that_writes_text_does_not_end_its_prompts():
    header = vocabulary(exports.tokenizer("qwen2", exports.ends_each_text))
    assert header.values["tokenizer.ggml.add_eos_token"] is False
    assert "ends each text with </s>" in header.notes[0]


@pytest.mark.parametrize(
    ("normalized", "text", "notes"), [(True, " lighthouse", 0), (False, "\u2581lighthouse", 1)], ids=["space", "mark"]
)
def test_an_added_word_with_a_space_mark_has_the_text_that_leads_to_it(normalized, text, notes):
    word = AddedToken("\u2581lighthouse", normalized=normalized)
    tokenizer = exports.tokenizer("gemma", lambda backend: backend.add_tokens([word]))
    header, index = vocabulary(tokenizer), tokenizer(f"a{text}").input_ids[-1]
    assert header.values["tokenizer.ggml.tokens"][index] == text
    assert header.values["tokenizer.ggml.token_type"][index] == gguf.TokenType.USER_DEFINED
    assert len(header.notes) == notes


def test_a_vocabulary_size_far_above_the_tokenizers_is_refused_before_it_is_padded():
    with pytest.raises(CheckpointError, match="vocab_size = 4,194,304"):
        vocabulary(exports.tokenizer("gpt-2"), vocab_size=2**22)
