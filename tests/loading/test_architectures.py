"""What we save reloads to the same logits, here and in stock transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file
from support import models
from support.models import IDS, distance
from support.packing import edited, int_scheme, pack, packed_layers
from support.stock import StockError, stock_logits
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText, T5EncoderModel

from hf_quant_plugin import HfQuantConfig, load
from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.formats.scheme import SCALED_PACKED_INT, QuantArgs, Scheme
from hf_quant_plugin.nn.quantized_cache import attention_modules, quantize_kv_cache

REFERENCE = HfQuantConfig(backend="reference")
HEADS = ("lm_head", "cls.predictions.decoder")
#: Part of a tower, of a fused projection and of a layer's experts stays dense.
SOME = (r"re:.*\.0\..*q_proj", r"re:.*layers\.0\..*experts\.[01]\.")
TEQ = Scheme(weights=int_scheme().weights, format=SCALED_PACKED_INT)


def round_trip(model, folder):
    model.save_pretrained(folder)
    again, info = load(folder, backend="reference", output_loading_info=True)
    assert not any(info.values())
    assert packed_layers(again).keys() == packed_layers(model).keys()
    assert distance(models.logits(again), models.logits(model)) < 1e-6
    return again


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "head"),
    [*((name, "packed") for name in models.LAYOUTS), *((name, "dense") for name in ("mixtral", "gpt2", "bert", "t5"))],
)
def test_round_trip(name, head, tmp_path):
    ignore = HEADS if head == "dense" else SOME
    dense = models.logits(models.tiny(name, models.NARROW))
    model = pack(models.tiny(name, models.NARROW), int_scheme(8), ignore)
    assert 0 < distance(models.logits(model), dense) < 0.15  # a token may change its experts
    again = round_trip(model, tmp_path / "first")
    again.tie_weights()
    again.save_pretrained(tmp_path / "second")
    first, second = (load_file(tmp_path / part / "model.safetensors") for part in ("first", "second"))
    assert first.keys() == second.keys()
    assert all(torch.equal(first[key], second[key]) for key in first)
    assert distance(models.logits(again.dequantize()), models.logits(model)) < 1e-5


@pytest.mark.parametrize("preset", ["W8A8", "NVFP4"])
def test_experts_are_stored_one_by_one(preset, tmp_path):
    round_trip(pack(models.tiny("mixtral", models.NARROW), PRESETS[preset]), tmp_path)
    assert "model.layers.1.block_sparse_moe.experts.3.w3.weight_scale" in load_file(tmp_path / "model.safetensors")


@pytest.mark.parametrize(("bits", "symmetric"), [(2, True), (3, False), (5, False), (6, True), (7, False)])
def test_odd_shapes_and_ragged_groups(bits, symmetric, tmp_path):
    model = models.tiny("llama", models.NARROW, hidden_size=38, intermediate_size=53, vocab_size=67)
    round_trip(pack(model, int_scheme(bits, 24, symmetric=symmetric), ignore=()), tmp_path)


def test_any_auto_class(tmp_path):
    llava = pack(models.tiny("llava", models.NARROW), ignore=("lm_head", "re:.*vision.*fc1"))
    llava.save_pretrained(tmp_path / "llava")
    base = AutoModel.from_pretrained(tmp_path / "llava", quantization_config=REFERENCE)
    image = {"input_ids": torch.tensor([[5, 95, 95, 95, 95, 6]]), "pixel_values": torch.ones(1, 3, 16, 16)}
    assert torch.equal(base(**image)[0], llava.model(**image)[0])

    t5 = pack(models.tiny("t5", models.NARROW))
    t5.save_pretrained(tmp_path / "t5")
    encoder = T5EncoderModel.from_pretrained(tmp_path / "t5", quantization_config=REFERENCE)
    assert torch.equal(encoder(IDS)[0], t5.encoder(IDS)[0])
    half = load(tmp_path / "t5", dtype=torch.float16)
    assert half.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32


@pytest.mark.slow
def test_qwen3_5_under_either_auto_class(tmp_path):
    model = pack(models.tiny("qwen3_5_4b", depth=4), ignore=("lm_head", "re:.*visual", "re:.*in_proj_a"))
    model.save_pretrained(tmp_path / "whole")
    expected = models.logits(model)
    for auto in (AutoModelForImageTextToText, AutoModelForCausalLM):
        again = auto.from_pretrained(tmp_path / "whole", quantization_config=REFERENCE)
        assert distance(models.logits(again), expected) < 1e-6
    round_trip(again, tmp_path / "text")
    assert "model.language_model.layers.0.linear_attn.in_proj_a" in again.config.quantization_config.to_dict()["ignore"]


@pytest.mark.slow
def test_diffusion_gemma_holds_and_stores_shared_layers_once(tmp_path):
    model = pack(models.tiny("diffusion_gemma", depth=2), ignore=("lm_head", "re:.*vision", "re:.*router"))
    again = round_trip(model, tmp_path / "once")
    assert not [
        key for key in load_file(tmp_path / "once/model.safetensors") if "encoder.language" in key and "weight" in key
    ]
    assert again.get_memory_footprint() == model.get_memory_footprint()

    def as_llm_compressor_does(state):
        state.update({key: value.clone() for key, value in model.state_dict().items() if "weight_" in key})

    twice = load(edited(tmp_path / "once", tmp_path / "twice", as_llm_compressor_does))
    assert twice.get_memory_footprint() == model.get_memory_footprint()


def test_packed_head_unties_the_config(tmp_path):
    again = round_trip(pack(models.tiny("llama", models.NARROW, tie_word_embeddings=True), ignore=()), tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"] is False
    assert torch.equal(
        again.model.embed_tokens.weight,
        models.tiny("llama", models.NARROW, tie_word_embeddings=True).model.embed_tokens.weight,
    )


def test_dense_head_stays_tied_and_is_stored_once(tmp_path):
    again = round_trip(pack(models.tiny("llama", models.NARROW, tie_word_embeddings=True)), tmp_path)
    assert again.lm_head.weight is again.model.embed_tokens.weight
    assert "lm_head.weight" not in load_file(tmp_path / "model.safetensors")


def _with_kv_cache():
    model, args = models.tiny("llama", models.NARROW), QuantArgs(type="float")
    for attention in attention_modules(model).values():
        quantize_kv_cache(attention, args, {"k_scale": torch.tensor([0.01]), "v_scale": torch.tensor([0.02])})
    return pack(model, kv_cache_scheme=args)


def _mixed(name):
    return PRESETS["FP8_DYNAMIC"] if "attn" in name else int_scheme(8 if "down" in name else 4)


_BLOCKS = Scheme(weights=QuantArgs(type="float", strategy="block", block_structure=(16, 16)))
_STATIC = Scheme(weights=PRESETS["W8A8"].weights, input_activations=QuantArgs(symmetric=False))
_W4A8 = Scheme(weights=int_scheme().weights, input_activations=PRESETS["W8A8"].input_activations)
PORTABLE = {
    **{
        name: lambda name=name: pack(models.tiny("llama", models.NARROW), PRESETS[name])
        for name in ("W8A8", "FP8", "NVFP4A16", "NVFP4", "MXFP4A16", "MXFP4")
    },
    **{
        f"int{bits}": lambda bits=bits: pack(
            models.tiny("llama", models.NARROW), int_scheme(bits, symmetric=bits % 2 == 0)
        )
        for bits in (2, 3, 4, 5, 8)
    },
    "channel": lambda: pack(models.tiny("llama", models.NARROW), int_scheme(4, -1, symmetric=False)),
    "blocks": lambda: pack(models.tiny("llama", models.NARROW), _BLOCKS),
    "static": lambda: pack(models.tiny("llama", models.NARROW), _STATIC),
    "w4a8": lambda: pack(models.tiny("llama", models.NARROW), _W4A8),
    "kv cache": _with_kv_cache,
    "mixed": lambda: pack(models.tiny("llama", models.NARROW), _mixed, targets=[("re:.*self_attn.*",), ("Linear",)]),
    "tied head": lambda: pack(models.tiny("llama", models.NARROW, tie_word_embeddings=True), ignore=()),
    "bert head": lambda: pack(models.tiny("bert", models.NARROW), ignore=()),
    "llava": lambda: pack(models.tiny("llava", models.NARROW), ignore=("lm_head", "re:.*up_proj")),
    "llama 4": lambda: pack(models.tiny("llama4", models.NARROW), ignore=("lm_head", r"re:.*0\..*experts")),
    "split qkv": lambda: pack(models.tiny("nomic_bert", models.NARROW), ignore=SOME),
    "mixtral": lambda: pack(models.tiny("mixtral", models.NARROW)),
}
PLUGIN_ONLY = {
    "unfolded teq": lambda: pack(models.tiny("llama", models.NARROW), TEQ),
    "conv1d": lambda: pack(models.tiny("gpt2", models.NARROW)),
}
#: Stock transformers expands NVFP4 weights in bfloat16, and FP4 activations magnify that.
TOLERANCE = {"NVFP4A16": 5e-3, "NVFP4": 8e-2}


@pytest.mark.slow
def test_stock_transformers_reproduces_our_logits_or_raises(tmp_path):
    ours = {name: models.logits(round_trip(make(), tmp_path / name)) for name, make in (PORTABLE | PLUGIN_ONLY).items()}
    stock = dict(zip(ours, stock_logits([tmp_path / name for name in ours], IDS), strict=True))
    errors = {
        name: stock[name] if isinstance(stock[name], StockError) else distance(stock[name], ours[name])
        for name in PORTABLE
    }
    assert {name: e for name, e in errors.items() if not (isinstance(e, float) and e < TOLERANCE.get(name, 1e-4))} == {}
    assert all(isinstance(stock[name], StockError) and "format" in str(stock[name]) for name in PLUGIN_ONLY)
