"""Tokenizers that need care: Mistral's, and those that transformers corrects by their Hub id."""

import json
from pathlib import Path

import pytest
import transformers as tf
from support import models
from support.hub import NEAREST, byte_tokenizer, save_base
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers

from hf_quant_plugin import quantize
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.checkpoint.tokenizer import text_tokenizer

mistral_common = pytest.importorskip("mistral_common")

TEXT = "'The' theEnd costs 12345, and/or\n/ less."
CHAT = [{"role": "user", "content": "Who's there?"}]
LLAMA3_SPLIT = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
LLAMA3_SPLIT += r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


@pytest.fixture(scope="module")
def tekken():
    """The first three thousand tokens of Mistral's vocabulary."""
    whole = json.loads((Path(mistral_common.__file__).with_name("data") / "tekken_240718.json").read_bytes())
    whole["config"].update(default_vocab_size=3000, num_vocab_tokens=2000)
    return json.dumps(whole | {"vocab": whole["vocab"][:2000]})


@pytest.fixture
def mistral(tekken, tmp_path):
    """A model whose only tokenizer file is tekken.json."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 4}
    tf.MistralForCausalLM(tf.MistralConfig(vocab_size=3000, num_hidden_layers=1, **sizes)).save_pretrained(
        tmp_path / "m"
    )
    (tmp_path / "m/tekken.json").write_text(tekken)
    return tmp_path / "m"


def add_converted_files(folder):
    CheckpointSource.of(folder).tokenizer().save_pretrained(folder)


def chat_ids(tokenizer):
    return tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=True)["input_ids"]


@pytest.mark.parametrize("route", ["tekken.json", "tokenizer.json", "given"])
@pytest.mark.slow
def test_text_and_chats_get_the_ids_of_mistral_common(mistral, route):
    theirs = tf.MistralCommonBackend.from_pretrained(mistral)
    if route == "tokenizer.json":
        add_converted_files(mistral)
    ours = text_tokenizer(theirs) if route == "given" else CheckpointSource.of(mistral).tokenizer()
    assert ours.chat_template
    assert ours(TEXT)["input_ids"] == theirs(TEXT)["input_ids"]
    assert chat_ids(ours) == chat_ids(theirs)


@pytest.mark.parametrize("dataset", [[TEXT, {"messages": CHAT}], None], ids=["data", "its own text"])
@pytest.mark.slow
def test_a_given_tokenizer_of_mistral_common_calibrates_and_no_file_is_lost(mistral, tmp_path, dataset):
    add_converted_files(mistral)
    model, tokenizer = (
        tf.AutoModelForCausalLM.from_pretrained(mistral),
        tf.MistralCommonBackend.from_pretrained(mistral),
    )
    recipe = "GPTQModifier: {scheme: W4A16, ignore: [lm_head]}"
    quantize(model, recipe, dataset=dataset, tokenizer=tokenizer, num_samples=2, max_length=16, progress=False)
    model.save_pretrained(tmp_path / "out")
    for name in ("tekken.json", "tokenizer.json", "chat_template.jinja"):
        assert (tmp_path / "out" / name).read_bytes() == (mistral / name).read_bytes()


def give_llama3_split(folder):
    pipeline = Tokenizer.from_file(str(folder / "tokenizer.json"))
    split = pre_tokenizers.Split(Regex(LLAMA3_SPLIT), "isolated")
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    pipeline.save(str(folder / "tokenizer.json"))


@pytest.mark.slow
def test_the_wrong_split_of_mistrals_vocabulary_is_corrected_in_the_copy_too(mistral, cli, tmp_path):
    right = tf.MistralCommonBackend.from_pretrained(mistral)(TEXT)["input_ids"]
    add_converted_files(mistral)
    (mistral / "tekken.json").unlink()
    give_llama3_split(mistral)
    assert tf.AutoTokenizer.from_pretrained(mistral)(TEXT)["input_ids"] != right
    assert CheckpointSource.of(mistral).tokenizer()(TEXT)["input_ids"] == right
    assert cli("quantize", mistral, "-o", tmp_path / "out", "-r", NEAREST).status == 0
    assert tf.AutoTokenizer.from_pretrained(tmp_path / "out")(TEXT)["input_ids"] == right


def test_another_vocabulary_keeps_llama3s_split(mistral):
    (mistral / "tekken.json").unlink()
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["[INST]"])
    tokenizer.save_pretrained(mistral)
    give_llama3_split(mistral)
    assert CheckpointSource.of(mistral).auxiliary()["tokenizer.json"] == (mistral / "tokenizer.json").read_bytes()


def test_a_processor_encodes_image_tokens_beside_mistral_common(mistral):
    tokenizer = CheckpointSource.of(mistral).tokenizer()
    tf.LlavaProcessor(tf.CLIPImageProcessorPil(), tokenizer, image_token="[IMG]").save_pretrained(mistral)
    assert CheckpointSource.of(mistral).processor().tokenizer("[IMG]")["input_ids"] == [1, 10]


@pytest.mark.slow
def test_a_tokenizer_that_transformers_corrects_by_id_is_corrected_in_the_copy_too(hub, cli, tmp_path):
    folder, name = save_base(tmp_path / "base", models.tiny("byte_llama")), "deepseek-ai/deepseek-coder-tiny"
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()  # which the declared class drops
    tf.CLIPProcessor(tf.CLIPImageProcessorPil(), tokenizer).save_pretrained(folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"tokenizer_class": "GPT2Tokenizer"}))
    hub.add(name, folder)
    right = tf.AutoTokenizer.from_pretrained(name)(TEXT)["input_ids"]
    assert tf.AutoTokenizer.from_pretrained(folder)(TEXT)["input_ids"] != right
    assert CheckpointSource.of(name).tokenizer()(TEXT)["input_ids"] == right
    assert CheckpointSource.of(name).processor().tokenizer(TEXT)["input_ids"] == right
    assert cli("quantize", name, "-o", tmp_path / "out", "-r", NEAREST).status == 0
    assert tf.AutoTokenizer.from_pretrained(tmp_path / "out")(TEXT)["input_ids"] == right
