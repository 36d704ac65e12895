"""`hf-quant convert` to a GGUF file. tests/llamacpp runs such files in llama.cpp."""

import re
import sys

import gguf
import pytest
import torch
import transformers as tf
from support import exports, models, packing
from support.exports import ALL_FAMILIES, FAMILIES, Q4_0, export, meta_model, pack, read, rope, saved, tiny
from support.hub import FIXTURES
from support.runs import edit_json, rewrite

from hf_quant_plugin import load
from hf_quant_plugin.checkpoint.gguf.table import ARCHITECTURES, CLASSES, architecture_of, describe
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.errors import UnsupportedError
from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.write.runtimes.llamacpp.gguf_writer import open_for_gguf
from hf_quant_plugin.write.runtimes.llamacpp.tensor_table import largest_file_bytes

pytestmark = pytest.mark.slow

IDS = models.tokens(1, 24)


@pytest.fixture
def folder(tmp_path):
    return saved(tmp_path / "model", pack(tiny("llama3", torch.bfloat16), table=Q4_0), exports.tokenizer("llama-bpe"))


def is_matrix(name, weight):
    return weight.squeeze().dim() > 1 and "bias" not in name and "norm" not in name


def assert_holds_the_matrices_of(folder, path):
    """The same values, in whatever order."""
    model, (_, types, tensors) = load(folder, dtype=torch.float32).dequantize(), read(path)
    parts = torch.nn.ModuleList([model.get_decoder(), model.lm_head])
    expected = [weight.detach() for name, weight in parts.named_parameters() if is_matrix(name, weight)]
    for name in [name for name in tensors if name.endswith(".scale") and "NVFP4" in types.values()]:
        weight = tensors[name.replace(".scale", ".weight")]
        weight *= tensors.pop(name).reshape(-1, *[1] * (weight.dim() - 1))
    found = [weight for name, weight in tensors.items() if is_matrix(name, weight)]
    values = [torch.cat([w.flatten() for w in weights]).sort().values for weights in (found, expected)]
    torch.testing.assert_close(*values, rtol=1e-3, atol=0)


@pytest.mark.parametrize("family", [*FAMILIES, "gemma3_vision"])
def test_each_family_is_written_with_the_tensors_of_its_architecture_and_loads_again(family, tmp_path):
    model = pack(tiny(family), table=Q4_0)
    values, types, _ = read(export(folder := saved(tmp_path / "model", model)).path)
    (architecture,) = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == values["general.architecture"]]
    blocks = range(values[f"{values['general.architecture']}.block_count"])
    known = {gguf.TENSOR_NAMES[kind].format(bid=i) for kind in gguf.MODEL_TENSORS[architecture] for i in blocks}
    assert {re.sub(r"\.(weight|bias|scale)$", "", name) for name in types} <= known | {
        "rope_freqs",
        "rope_factors_long",
        "rope_factors_short",
    }
    assert types["token_embd.weight"] == types["blk.1.attn_output.weight"] == "Q4_0"
    assert ("output.weight" in types) != model.config.tie_word_embeddings
    found = load(f"{folder}.gguf", backend="reference")
    assert models.distance(models.logits(found, IDS), models.logits(model, IDS)) < 2e-3


@pytest.mark.parametrize("family", ["llama", "granite4_hybrid_moe", "gemma3_vision"])
def test_the_gguf_package_decodes_the_weights_of_the_model(family, tmp_path):
    folder = saved(tmp_path / "model", pack(tiny(family, torch.bfloat16), table=Q4_0))
    assert_holds_the_matrices_of(folder, export(folder).path)


def test_the_size_that_is_planned_is_just_above_that_of_the_file(folder):
    tensors = open_for_gguf(CheckpointSource.of(folder))
    assert 0 <= largest_file_bytes(tensors.header, tensors.entries) - export(folder).file_bytes < 512


def test_every_architecture_has_a_tiny_model():
    built = [meta_model(family) for family in ALL_FAMILIES]
    assert {type(model).__name__ for model in built} == set(CLASSES)
    assert {id(architecture_of(model)) for model in built} == set(map(id, ARCHITECTURES))


def test_the_gguf_reader_of_transformers_gets_the_same_model(tmp_path):
    model = pack(tiny("mistral", torch.float16))
    file = export(folder := saved(tmp_path / "model", model)).path
    stock = {"quantization_config": tf.GgufConfig(), "dtype": torch.float32}
    found = tf.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=file.name, **stock)
    assert models.distance(models.logits(found), models.logits(load(folder, dtype=torch.float32))) < 1e-3


@pytest.mark.parametrize("name", ["nvfp4", "teq_sym_folded_hf"])
def test_checkpoints_of_other_writers_convert(name, tmp_path):
    assert_holds_the_matrices_of(FIXTURES / name, export(FIXTURES / name, tmp_path / "model.gguf").path)


def test_the_command_writes_one_file_with_the_tokenizer(cli, folder, tmp_path):
    result = cli("convert", folder, "--output", tmp_path / "new/model.gguf", "--json")
    assert (result.json["format"], result.json["notes"], next(iter(result.json["types"]))) == ("gguf", [], "Q4_0")
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["model.gguf"]
    values, tokenizer = read(tmp_path / "new/model.gguf")[0], tf.AutoTokenizer.from_pretrained(folder)
    tokens = values["tokenizer.ggml.tokens"]
    assert len(tokens) == 1024
    assert tokens[: len(tokenizer)] == tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    assert (values["tokenizer.chat_template"], values["tokenizer.ggml.add_bos_token"]) == (exports.CHAT, True)


def test_an_existing_file_is_replaced_only_on_request_and_only_by_a_whole_one(cli, folder, tmp_path):
    (output := tmp_path / "model.gguf").write_text("earlier")
    assert "--overwrite" in cli("convert", folder, "-o", output).error
    assert "--dense" in cli("convert", folder, "-o", output, "--overwrite", "--dense").error
    key = "model.layers.1.mlp.down_proj.weight_scale"
    for factor in (1e9, 1e-15):
        rewrite(folder, lambda tensors: tensors.update({key: tensors[key] * factor}))  # noqa: B023
        assert "down_proj are outside the range" in cli("convert", folder, "-o", output, "--overwrite").error
        assert output.read_text() == "earlier"
        assert set(tmp_path.glob("model*")) == {folder, output}
    rewrite(folder, lambda tensors: tensors.update({key: tensors[key] * 1e6}))
    assert "Saved to" in cli("convert", folder, "-o", output, "--overwrite").out
    assert output.read_bytes().startswith(b"GGUF")
    assert cli("inspect", output, "--json").json["dialect"] == "gguf"


def test_without_the_gguf_package_the_extra_is_named(cli, folder, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert "hf-quant-plugin[gguf]" in cli("convert", folder, "-o", tmp_path / "model.gguf").error


@pytest.mark.parametrize(
    ("scheme", "dtype", "words"),
    [
        (
            packing.int_scheme(4, 64, symmetric=False),
            torch.float16,
            "14 layers of int4 group 64 asymmetric are written as Q5_0",
        ),
        (Q4_0, torch.float32, "scales are float16"),
        (PRESETS["NVFP4A16"], torch.bfloat16, "NVFP4 needs a recent llama.cpp"),
        (PRESETS["W8A8"], torch.bfloat16, "activations"),
    ],
)
def test_each_departure_from_the_checkpoint_is_reported(cli, tmp_path, scheme, dtype, words):
    folder = saved(tmp_path / "model", pack(tiny("llama", dtype), scheme), exports.tokenizer("gpt-2"))
    result = cli("convert", folder, "-o", tmp_path / "model.gguf", "--json")
    (note,) = result.json["notes"]
    assert words in note
    assert f"warning: {note}" in result.err


def test_a_quantized_router_is_written_as_floats_and_reported(tmp_path):
    folder, router = saved(tmp_path / "model", pack(tiny("qwen3_moe", torch.float16))), "model.layers.0.mlp.gate"

    def quantize_router(tensors):
        stored = packing.quantize_weight(tensors.pop(f"{router}.weight"), Q4_0)
        tensors.update({f"{router}.{leaf}": tensor for leaf, tensor in stored.items()})

    def target_router(config):
        config["quantization_config"]["ignore"].remove(router)

    file = export(folder := packing.edited(folder, tmp_path / "edited", quantize_router, target_router))
    assert f"Written as floats, since they do not load packed: {router}." in file.notes
    assert_holds_the_matrices_of(folder, file.path)


def test_experts_of_several_widths_share_the_widest_type(tmp_path):
    model = pack(tiny("qwen3_moe", torch.float16), lambda name: packing.int_scheme(8 if ".10.up" in name else 4, 32))
    file = export(folder := saved(tmp_path / "model", model))
    types = read(file.path)[1]
    assert (types["blk.0.ffn_up_exps.weight"], types["blk.0.ffn_down_exps.weight"]) == ("Q8_0", "Q4_0")
    assert any("20 layers of int4 group 32 are written as Q8_0" in note for note in file.notes)
    assert_holds_the_matrices_of(folder, file.path)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (
            lambda: packing.pack(tiny("qwen3_moe"), Q4_0, ignore=["re:.*experts.3.*"]),
            "ffn_gate_exps.weight need F32 and Q4_0",
        ),
        (lambda: pack(tiny("llama3"), table=PRESETS["NVFP4A16"]), "to an embedding"),
        (lambda: pack(tiny("llama"), PRESETS["FP8_DYNAMIC"]), "model.layers.0.self_attn.q_proj"),
    ],
)
def test_layers_that_do_not_fit_are_refused_and_nothing_is_written(cli, tmp_path, make, words):
    error = cli("convert", saved(tmp_path / "model", make()), "-o", tmp_path / "new/model.gguf").error
    assert words in error
    assert "--recipe Q4_K_M" in error
    assert not (tmp_path / "new").exists()


def test_another_architecture_is_refused_by_name_before_its_weights_are_fetched(cli, hub, tmp_path):
    hub.add("team/opt", saved(tmp_path / "opt", models.tiny("opt")))
    assert "OPTForCausalLM cannot be written as GGUF" in cli("convert", "team/opt", "-o", tmp_path / "a.gguf").error
    assert not any("safetensors" in str(request) for request in hub.requests)


def test_a_model_with_another_head_is_refused(cli, folder, tmp_path):
    edit_json(folder / "config.json", architectures=["LlamaForSequenceClassification"])
    assert "LlamaForSequenceClassification" in cli("convert", folder, "-o", tmp_path / "a.gguf").error


@pytest.mark.parametrize(
    ("family", "changes", "setting"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", rope("dynamic", factor=2.0), "rope_type"),
        ("llama", rope("linear", factor=2.0, partial_rotary_factor=0.5), "partial_rotary_factor"),
        ("llama", rope("yarn", factor=2.0, beta_fast=16.0), "beta_fast"),
        ("llama", rope("yarn", factor=2.0, truncate=False), "truncate"),
        ("mistral", {"sliding_window": 8}, "sliding_window"),
        ("phi3", {"sliding_window": 8}, "sliding_window"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, "sliding_window"),
        ("qwen2", {"head_dim": 32}, "head_dim"),
        ("qwen2", {"rope_parameters": FAMILIES["llama3"][1]["rope_parameters"]}, "rope_type"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"is_causal": False}, "is_causal"),
        ("gemma4", {"layer_types": ["full_attention", "sliding_attention"] * 2}, "num_kv_shared_layers"),
        ("gemma4", {"vocab_size_per_layer_input": 512}, "vocab_size_per_layer_input"),
        ("qwen3_5", {"linear_key_head_dim": 32}, "linear_value_head_dim"),
        ("granite4_hybrid", {"mamba_expand": 4}, "mamba_expand"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("gpt2", {"activation_function": "relu"}, "activation_function"),
        # These classes have their window in every block, and ignore `layer_types`.
        *(
            (
                family,
                {"use_sliding_window": True, "sliding_window": 8, "layer_types": ["full_attention"] * 2},
                "sliding_window",
            )
            for family in ("phi3", "mixtral", "qwen3_moe")
        ),
    ],
)
def test_a_setting_that_llama_cpp_would_ignore_is_refused_by_name(family, changes, setting):
    with pytest.raises(UnsupportedError, match=f"has {setting} = "):
        describe(meta_model(family, **changes))


def test_a_long_sliding_window_becomes_the_context_length():
    header = describe(meta_model("mistral"))
    assert header.values["llama.context_length"] == 1024
    assert "sliding_window" in header.notes[0]


def test_a_mistral_with_layer_types_is_written_as_llama(cli, tmp_path):
    folder = saved(tmp_path / "model", tiny("mistral", head_dim=16))
    edit_json(folder / "config.json", layer_types=["full_attention", "sliding_attention"])
    assert cli("quantize", folder, "-o", tmp_path / "model.gguf", "--method", "rtn", "--quiet").status == 0
    assert read(tmp_path / "model.gguf")[0]["llama.context_length"] == 1024


@pytest.mark.parametrize("family", ["ministral", "qwen2", "qwen3"])
def test_a_window_that_no_block_has_leaves_the_context_whole(family):
    unused = {"use_sliding_window": True, "sliding_window": 8, "layer_types": ["full_attention"] * 2}
    assert not describe(meta_model(family, **unused)).notes


def test_gemma3_keeps_its_cap_on_logits_and_any_pattern_of_windows():
    values = describe(meta_model("gemma3_irregular")).values
    assert values["gemma3.final_logit_softcapping"] == 1.5
    assert values["gemma3.attention.sliding_window_pattern"] == [False, True, True]


@pytest.mark.parametrize(("family", "name"), [("llama_longrope", "llama"), ("granite_longrope", "granite")])
def test_longrope_is_named_so_that_its_factors_are_loaded(family, name):
    assert describe(meta_model(family)).values[f"{name}.rope.scaling.type"] == "longrope"


@pytest.mark.parametrize(("family", "name"), [("llama", "llama"), ("qwen3", "qwen3"), ("phi3", "phi3")])
def test_a_bidirectional_model_is_marked(family, name):
    assert describe(meta_model(family, is_causal=False)).values[f"{name}.attention.causal"] is False


def test_the_file_has_the_name_on_the_hub_and_no_local_one(cli, hub, folder, tmp_path):
    hub.add("team/published", folder)
    assert cli("convert", "team/published", "-o", tmp_path / "mine.gguf").status == 0
    assert read(tmp_path / "mine.gguf")[0]["general.name"] == "published"
    assert export(folder, tmp_path / "one.gguf").path.read_bytes() == export(folder).path.read_bytes()
