"""Loading GGUF files. tests/llamacpp compares with llama.cpp, and test_convert.py loads each family that it writes."""

import shutil
import warnings

import numpy as np
import peft
import pytest
import torch
import transformers as tf
from gguf import GGMLQuantizationType as Type
from support import exports, models
from support.gguf_files import BLOCK_SIZES, as_floats, contents, random_blocks, rewritten, written
from support.hub import cli, hub, no_plot  # noqa: F401

from hf_quant_plugin import CheckpointError, FallbackWarning, HfQuantConfig, UnsupportedError, load
from hf_quant_plugin.checkpoint.fold_record import FoldedScale, Folds
from hf_quant_plugin.checkpoint.gguf.conversion import LATTICES
from hf_quant_plugin.checkpoint.gguf.header import Header
from hf_quant_plugin.checkpoint.gguf.vocabulary import read_tokenizer
from hf_quant_plugin.loading import takeover
from hf_quant_plugin.nn.packed import PackedModule
from hf_quant_plugin.write.runtimes.llamacpp.tokenizer_metadata import add_vocabulary

IDS = models.tokens(1, 24)
OWN_TYPES = (
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q8_0",
    "Q2_K",
    "Q3_K",
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "IQ4_NL",
    "IQ4_XS",
    "MXFP4",
)
UP = "blk.0.ffn_up.weight"


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """A Llama 3 in Q4_0, with a tokenizer. Do not change it."""
    return written(tmp_path_factory.mktemp("gguf"), "llama3", "llama-bpe", exports.Q4_0)


@pytest.fixture(scope="module")
def expected(file):
    return models.logits(load(file.with_suffix("")), IDS)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """A Qwen3.5 of one block, whose value heads are half a block of 256 wide, as in the real ones."""
    heads = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 4}
    sizes = BLOCK_SIZES | heads | {"num_hidden_layers": 1, "layer_types": ["linear_attention"], "vocab_size": 32}
    return written(tmp_path_factory.mktemp("qwen"), "qwen3_5", None, **sizes)


def assert_same_logits(model, expected):
    assert models.distance(models.logits(model, IDS), expected) < 2e-3


def is_packed(model):
    return all(
        isinstance(m, PackedModule) for m in model.modules() if isinstance(m, torch.nn.Linear | torch.nn.Embedding)
    )


def weights_of(model):
    return {name: module.weight.clone() for name, module in model.named_modules() if hasattr(module, "weight")}


def assert_equals_its_floats(path, exact=True):
    """The weights are those of the same file once the gguf package has decoded it."""
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        model = load(path)
    floats = load(rewritten(path, path.with_name("floats.gguf"), tensors=as_floats))
    torch.testing.assert_close(weights_of(model), weights_of(floats), rtol=0, atol=0 if exact else 1e-7)
    return model


def test_from_pretrained_keeps_the_file_packed_and_keeps_the_rotary_scaling(file, expected):
    model = tf.AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, use_cache=False)
    assert is_packed(model)
    assert model.config.rope_parameters == exports.FAMILIES["llama3"][1]["rope_parameters"]
    assert (model.name_or_path, model.config.use_cache) == (str(file), False)
    assert model.get_memory_footprint() < 1.1 * file.stat().st_size
    assert_same_logits(model, expected)


def test_other_factors_for_the_frequencies_are_kept_too(file, tmp_path):
    factors = np.linspace(1, 9, 8, dtype=np.float32)
    path = rewritten(
        file, tmp_path / "a.gguf", tensors=lambda all: all.update({"rope_freqs.weight": (factors, Type.F32)})
    )
    torch.testing.assert_close(
        load(path).model.rotary_emb.inv_freq, 300 ** -(torch.arange(8) / 8) / torch.tensor(factors)
    )


@pytest.mark.parametrize("kind", [*OWN_TYPES, *LATTICES])
def test_each_type_is_packed_exactly_even_where_columns_are_reordered(kind, qwen, tmp_path):
    def quantize(arrays):
        for name in ("token_embd.weight", "blk.0.attn_gate.weight", "blk.0.ssm_out.weight"):
            arrays[name] = random_blocks(kind, arrays[name][0].shape)

    model = assert_equals_its_floats(rewritten(qwen, tmp_path / "a.gguf", tensors=quantize))
    attention = model.model.layers[0].linear_attn
    assert all(isinstance(layer, PackedModule) for layer in (attention.in_proj_z, attention.out_proj, model.lm_head))
    x = torch.randn(2, 512)
    assert models.distance(attention.out_proj(x), x @ attention.out_proj.weight.T) < 0.02


@pytest.mark.parametrize(("kind", "said"), [("IQ2_XS", "widened exactly"), ("TQ2_0", "read as floats")])
def test_a_type_that_takes_more_memory_than_in_the_file_is_reported(kind, said, qwen, tmp_path):
    path = rewritten(qwen, tmp_path / "a.gguf", tensors=lambda all: all.update({UP: random_blocks(kind, (256, 256))}))
    with pytest.warns(FallbackWarning, match=said):
        model = load(path)
    model.save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(weights_of(load(tmp_path / "saved")), weights_of(assert_equals_its_floats(path)))


def test_joined_projections_are_taken_apart(file, expected, tmp_path):
    def join(arrays):
        parts = [arrays.pop(f"blk.1.attn_{part}.weight")[0] for part in "qkv"]
        arrays["blk.1.attn_qkv.weight"] = np.concatenate(parts), Type.Q4_0

    assert_same_logits(load(rewritten(file, tmp_path / "a.gguf", tensors=join)), expected)


def test_a_layer_whose_halves_differ_in_type_is_read_as_floats(tmp_path):
    def quantize(arrays):
        for name, kind in ((UP, "Q4_0"), ("blk.0.ffn_gate.weight", "Q8_0")):
            arrays[name] = random_blocks(kind, arrays[name][0].shape)

    assert_equals_its_floats(rewritten(written(tmp_path, "granite4_hybrid"), tmp_path / "a.gguf", tensors=quantize))


def test_the_blocks_that_predict_further_tokens_are_left_out(qwen, tmp_path):
    def add_block(arrays):
        arrays["blk.1.nextn.enorm.weight"] = arrays["output_norm.weight"]

    counts = {"qwen35.block_count": 2, "qwen35.nextn_predict_layers": 1}
    path = rewritten(qwen, tmp_path / "a.gguf", counts, add_block)
    torch.testing.assert_close(load(path).state_dict(), load(qwen).state_dict())


def test_a_file_of_floats_gives_an_ordinary_model(cli, tmp_path):  # noqa: F811
    original = exports.tiny("gpt_oss", torch.bfloat16)
    model = load(exports.export(exports.saved(tmp_path / "model", original)).path)
    assert not getattr(model, "is_quantized", False)
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert cli("convert", tmp_path / "model.gguf", "-o", tmp_path / "again").status == 0
    torch.testing.assert_close(load(tmp_path / "again").state_dict(), original.state_dict(), rtol=0, atol=0)


def test_a_split_file_loads_from_any_part_and_a_missing_part_is_named(file, expected, tmp_path):
    rewritten(file, tmp_path / "a.gguf", split_max_tensors=8, small_first_shard=True)
    first, second, *_, last = sorted(tmp_path.glob("a-*.gguf"))
    assert_same_logits(load(second), expected)
    last.unlink()
    with pytest.raises(CheckpointError, match=last.name):
        load(first)
    with pytest.raises(CheckpointError, match="parts by its metadata"):
        load(first.rename(tmp_path / "b.gguf"))


def test_a_file_on_the_hub_is_found_by_name_or_by_tag_and_no_other_is_fetched(file, expected, hub, tmp_path):  # noqa: F811
    (tmp_path / "repo/small").mkdir(parents=True)
    rewritten(file, tmp_path / "repo/small/Tiny-Q4_0.gguf", split_max_tensors=16)
    (tmp_path / "repo/Tiny-IQ4_0.gguf").write_bytes(b"another")
    hub.add("team/Tiny-GGUF", tmp_path / "repo")
    name = "small/Tiny-Q4_0-00001-of-00002.gguf"
    assert_same_logits(tf.AutoModelForCausalLM.from_pretrained("team/Tiny-GGUF", gguf_file=name), expected)
    assert load("team/Tiny-GGUF:q4_0").name_or_path == f"team/Tiny-GGUF:{name}"
    assert_same_logits(tf.AutoModelForCausalLM.from_pretrained(f"team/Tiny-GGUF:{name}"), expected)
    assert_same_logits(load("team/Tiny-GGUF:Q4_0", local_files_only=True), expected)
    assert not any("IQ4_0" in str(request) for request in hub.requests)
    with pytest.raises(CheckpointError, match=r"no GGUF file with the tag Q8_0. It has Tiny-IQ4_0\.gguf"):
        load("team/Tiny-GGUF:Q8_0")
    with pytest.raises(OSError, match=r"no file absent\.gguf"):
        load("team/Tiny-GGUF", gguf_file="absent.gguf")


def test_a_pipeline_takes_each_name_of_a_file(file, expected, hub, tmp_path):  # noqa: F811
    (tmp_path / "repo").mkdir()
    shutil.copy(file, tmp_path / "repo/Tiny-Q4_0.gguf")
    hub.add("team/Tiny-GGUF", tmp_path / "repo")
    for arguments in [
        {"model": file},
        {"model": str(file), "task": "text-generation", "dtype": "float32", "device_map": "cpu"},
        {"model": "team/Tiny-GGUF:Q4_0"},
        {"model": "team/Tiny-GGUF", "task": "text-generation", "model_kwargs": {"gguf_file": "Tiny-Q4_0.gguf"}},
    ]:
        write = tf.pipeline(**arguments)
        assert is_packed(write.model), arguments
        assert_same_logits(write.model.cpu(), expected)
        assert write.tokenizer.chat_template == exports.CHAT
        assert write("Hello", max_new_tokens=2)[0]["generated_text"].startswith("Hello")


def test_a_pipeline_does_not_take_an_embedder_for_a_writer(file, tmp_path):
    path = rewritten(file, tmp_path / "a.gguf", {"llama.pooling_type": 1})
    with pytest.raises(UnsupportedError, match="Name a task"):
        tf.pipeline(model=path)
    with pytest.warns(FallbackWarning, match="without its pooling"):
        assert np.shape(tf.pipeline("feature-extraction", path)("Hello"))[-1] == load(file).config.hidden_size


@pytest.mark.parametrize("kind", [*exports.BYTE_LEVEL, "llama2", "phi3", "gemma"])
def test_the_tokenizer_is_the_one_that_was_written(kind):
    original, header = exports.tokenizer(kind), Header("llama")
    add_vocabulary(header, exports.meta_model("llama"), original, "tiny")
    found = read_tokenizer("a.gguf", header.values)
    texts = [*exports.AWKWARD, "<|turn|>user\nHi  <think> \n so<|stop|>\n<|turn|>"]
    assert found(texts).input_ids == original(texts).input_ids


def test_the_chat_template_the_stops_and_the_sampling_settings_are_read(file, tmp_path):
    values = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "tokenizer.ggml.eot_token_id": 5}
    rewritten(file, tmp_path / "a.gguf", values)
    assert tf.AutoTokenizer.from_pretrained(tmp_path, gguf_file="a.gguf").chat_template == exports.CHAT
    settings = load(tmp_path, gguf_file="a.gguf").generation_config
    assert (settings.do_sample, settings.temperature, settings.top_k) == (True, 0.6, 20)
    assert settings.eos_token_id == [2, 5, 3]


def test_an_adapter_trains_on_a_file_and_finds_it_again(file, tmp_path):
    model = peft.get_peft_model(
        load(file), peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "up_proj"])
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    before = model(IDS, labels=IDS).loss
    before.backward()
    optimizer.step()
    assert model(IDS, labels=IDS).loss < before
    model.save_pretrained(tmp_path / "adapter")
    for opener in (load, peft.AutoPeftModelForCausalLM.from_pretrained):
        assert_same_logits(opener(tmp_path / "adapter"), models.logits(model.eval(), IDS))


def test_a_file_with_folded_scales_takes_only_the_adapters_that_were_trained_on_it(file, tmp_path):
    folder = shutil.copytree(file.with_suffix(""), tmp_path / "folded")
    scale = torch.full((64,), 2.0)
    Folds((FoldedScale(["model.norm"], 0.0, ["lm_head"], scale, scale),)).save(folder)
    paths = {"plain": file, "folded": exports.export(folder).path}
    for name, path in paths.items():
        peft.get_peft_model(load(path), peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(
            tmp_path / name / "a"
        )
    assert load(tmp_path / "folded/a").peft_config
    for adapter, base in (("plain", "folded"), ("folded", "plain")):
        with pytest.raises(UnsupportedError, match="folded scales in a GGUF file"):
            load(tmp_path / adapter / "a", base_model=paths[base])


def test_the_commands_open_a_file(file, expected, cli, tmp_path):  # noqa: F811
    info = cli("inspect", file, "--json").json
    assert (info["dialect"], info["groups"][0]["bits_per_weight"]) == ("gguf", 4.5)
    assert cli("generate", file, "Hello", "--max-new-tokens", 2, "--json").json["new_tokens"] == 2
    base = exports.saved(tmp_path / "base", exports.tiny("llama3"), exports.tokenizer("llama-bpe"))
    scores = [
        cli("eval", each, "--base-model", base, "--num-samples", 2, "--json").json
        for each in (file, file.with_suffix(""))
    ]
    assert scores[0]["kl"] == pytest.approx(scores[1]["kl"], rel=0.02)
    for flag in ("--packed", "--dense"):
        assert cli("convert", file, "-o", tmp_path / flag[2:], flag).status == 0
        assert_same_logits(load(tmp_path / flag[2:]), expected)
    assert tf.AutoTokenizer.from_pretrained(tmp_path / "dense").chat_template == exports.CHAT
    assert cli("convert", file, "-o", tmp_path / "again.gguf").status == 0
    np.testing.assert_array_equal(contents(tmp_path / "again.gguf")[1][UP][0], contents(file)[1][UP][0])
    assert (
        cli(
            "quantize",
            file,
            "--recipe",
            "QuantizationModifier: {scheme: W8A16, targets: [Linear]}",
            "-o",
            tmp_path / "int8",
        ).status
        == 0
    )
    assert "already quantized (gguf" in (tmp_path / "int8/README.md").read_text()


def test_an_architecture_that_we_lack_is_left_to_transformers(file, cli, tmp_path):  # noqa: F811
    path = rewritten(file, tmp_path / "a.gguf", {"general.architecture": "novel"})
    for opener in (tf.AutoModelForCausalLM.from_pretrained, load):
        with pytest.raises(ValueError, match="architecture novel is not supported"):
            opener(tmp_path, gguf_file="a.gguf")
    assert "holds a novel that the plugin cannot load" in cli("inspect", path).error


def test_a_load_that_transformers_keeps_packed_is_left_to_it(file, monkeypatch):
    monkeypatch.setattr(takeover, "stock_loader_keeps_gguf_packed", lambda _: True)
    arguments = {"pretrained_model_name_or_path": file.parent, "gguf_file": file.name}
    assert not is_packed(tf.AutoModelForCausalLM.from_pretrained(**arguments))
    assert is_packed(tf.LlamaForCausalLM.from_pretrained(**arguments, quantization_config=HfQuantConfig()))


def _nan_scale(arrays):
    arrays[UP][0][3, :2] = 0xFF


@pytest.mark.parametrize(
    ("values", "tensors", "said"),
    [
        ({"llama.block_count": 2**27}, None, "block_count is 134217728"),
        ({"llama.block_count": 1}, None, r"with the tensor blk\.1"),
        ({"llama.embedding_length": None}, None, "embedding_length is missing"),
        ({"llama.embedding_length": 2**28}, None, "token_embd.weight has the shape"),
        ({"llama.attention.head_count": "four"}, None, "head_count is 'four'"),
        ({"llama.attention.key_length": 2**27}, None, "key_length"),
        ({"llama.rope.freq_base": float("nan")}, None, "freq_base is nan"),
        ({"llama.expert_count": 16000, "llama.expert_used_count": 2}, None, "expert_count"),
        ({"prism.hadamard.version": 1}, None, "Hadamard"),
        ({"tokenizer.ggml.tokens": ["a"]}, None, "1 tokens for 1,024 rows"),
        ({}, lambda arrays: arrays.pop(UP), f"lacks the tensor {UP}"),
        ({}, lambda arrays: arrays.update({UP: random_blocks("Q4_0", (64, 128))}), f"{UP} has the shape"),
        ({}, lambda arrays: arrays.update(extra=arrays[UP]), "with the tensor extra"),
        ({}, _nan_scale, f"{UP} .* NaN"),
    ],
)
def test_a_file_that_contradicts_itself_is_refused_by_name(values, tensors, said, file, tmp_path):
    with pytest.raises((CheckpointError, UnsupportedError), match=said) as caught:
        load(rewritten(file, tmp_path / "bad.gguf", values, tensors))
    assert "bad.gguf" in str(caught.value)
