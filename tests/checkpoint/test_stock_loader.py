"""Stock transformers computes our logits, or raises an error that names the plugin."""

from types import SimpleNamespace

import pytest
import torch
import transformers as tf
from compressed_tensors.quantization import QuantizationArgs, QuantizationStatus
from compressed_tensors.quantization.lifecycle.forward import forward_quantize
from support import models
from support.packing import edited, int_scheme, pack
from support.stock import stock_logits

import hf_quant_plugin as hq
from hf_quant_plugin.cli import main
from hf_quant_plugin.formats.compressed_tensors import STOCK_REFUSAL_KEY
from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::hf_quant_plugin.FallbackWarning")]

INT4, INT8, FP8 = int_scheme(), int_scheme(8), Scheme(weights=PRESETS["FP8_DYNAMIC"].weights)
CACHE = {"QuantizationModifier": {"kv_cache_scheme": {"num_bits": 4}}}


def tiny(kind):
    return models.tiny(kind, models.NARROW, initializer_range=0.1)


def packed(kind, scheme=INT4, dense=(), **options):
    return lambda: pack(tiny(kind), scheme, ("lm_head", *dense), **options)


def quantized(kind, recipe, **options):
    def make():
        model = tiny(kind)
        hq.quantize(model, recipe, dataset=models.token_rows(), backend="reference", progress=False, **options)
        return model

    return make


def where(part, inside, outside):
    return lambda name: inside if part in name else outside


READ = {
    "3-bit experts": packed("qwen3_moe", int_scheme(3)),
    "fp8 experts": packed("mixtral", FP8),
    "mxfp4 experts": packed("glm4_moe", PRESETS["MXFP4A16"]),
    "experts with their own width": packed("qwen3_moe", where("experts", INT4, INT8)),
    "experts in groups and channels": packed("qwen3_moe", where("layers.1.mlp", int_scheme(4, -1), INT4)),
    "a dense block beside fp8 experts": packed("mixtral", FP8, [r"re:.*\.0\..*experts"]),
    "dense gates beside fp8 experts": packed("mixtral", FP8, ["re:.*experts.*gate_proj"]),
    "dense gpt-oss experts": packed("gpt_oss", dense=["re:.*experts"]),
    "dense granite experts": packed("granite_moe", dense=["re:.*experts"]),
    "llama 4 experts with zero points": packed("llama4", int_scheme(symmetric=False)),
    "mxfp8 beside fp8": packed("llama", where("attn", PRESETS["MXFP8A16"], FP8)),
    "a cache": quantized("llama", CACHE),
}
REFUSED = {
    "granite experts": packed("granite_moe"),
    "gpt-oss experts": packed("gpt_oss"),
    "nvfp4 experts": packed("qwen3_moe", PRESETS["NVFP4A16"]),
    "mxfp8 experts": packed("mixtral", PRESETS["MXFP8A16"]),
    "experts with fp8 inputs": packed("qwen3_moe", PRESETS["FP8_DYNAMIC"]),
    "experts with a zero point per tensor": packed("mixtral", Scheme(weights=QuantArgs(num_bits=4, symmetric=False))),
    "experts of two widths": packed("qwen3_moe", where("layers.1", INT8, INT4)),
    "experts taken for the shared ones": packed(
        "glm4_moe", where(".experts", INT4, INT8), targets=("re:.*shared_experts.*proj",)
    ),
    "dense down projections": packed("mixtral", dense=["re:.*experts.*down_proj"]),
    "one dense expert among fp8 ones": packed("mixtral", FP8, [r"re:.*experts\.0\."]),
    "dense llama 4 experts": quantized("llama4", "W4A16", method="rtn", ignore="re:.*experts.*"),
    "a cache that it does not find": quantized("gpt2", CACHE),
    "a table and mixed widths": quantized("llama", "W4A16", method="rtn", embedding_bits=8),
    "conv1d": packed("gpt2"),
}


def without_refusal(config):
    del config["quantization_config"]["config_groups"]["group_0"][STOCK_REFUSAL_KEY]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("stock")


@pytest.fixture(scope="module")
def ours(root):
    logits = {}
    for name, make in (READ | REFUSED).items():
        model = make()
        model.save_pretrained(root / name)
        logits[name] = models.logits(model)
    for name in REFUSED:
        edited(root / name, root / f"{name}, unguarded", config=without_refusal)
    return logits


@pytest.fixture(scope="module")
def theirs(root, ours):
    folders = sorted(root.iterdir())
    return {folder.name: found for folder, found in zip(folders, stock_logits(folders, models.IDS), strict=True)}


@pytest.mark.parametrize("name", READ)
def test_stock_transformers_gives_our_logits(name, ours, theirs):
    assert torch.is_tensor(theirs[name]), theirs[name]
    # Stock transformers expands MX formats in bfloat16.
    assert models.distance(theirs[name], ours[name]) < 5e-3


@pytest.mark.parametrize("name", REFUSED)
def test_the_error_of_stock_transformers_names_the_plugin(name, theirs):
    assert "import_hf_quant_plugin" in str(theirs[name])


@pytest.mark.parametrize("name", REFUSED)
def test_without_the_refusal_stock_transformers_would_not_give_our_logits(name, ours, theirs):
    found = theirs[f"{name}, unguarded"]
    assert not torch.is_tensor(found) or not models.distance(found, ours[name]) < 5e-3


@pytest.mark.parametrize("name", REFUSED)
def test_the_plugin_reads_what_stock_transformers_refuses(name, root, ours):
    assert models.distance(models.logits(hq.load(root / name, backend="reference")), ours[name]) < 1e-6


def test_dequantizing_does_not_take_fp8_scales_for_exponents(root, ours, monkeypatch):
    monkeypatch.setenv("HF_QUANT_DISABLE", "1")
    with pytest.raises(RuntimeError, match="conversion"):
        hq.load(root / "mxfp8 beside fp8", quantization_config=tf.CompressedTensorsConfig(dequantize=True))


def test_compressed_tensors_rounds_nvfp4_inputs_as_we_do():
    model = pack(tiny("llama"), PRESETS["NVFP4"])
    layer, x = model.model.layers[0].mlp.up_proj, torch.randn(1, 8, 32, generator=torch.Generator().manual_seed(0))
    written = model.config.quantization_config.to_dict()["config_groups"]["group_0"]
    args = QuantizationArgs.model_validate(written["input_activations"])
    scales = SimpleNamespace(quantization_status=QuantizationStatus.FROZEN, **layer.stored_tensors())
    rounded = forward_quantize(scales, x, "input", args)
    assert models.distance(layer(x), rounded @ layer.weight.T) < 1e-5


@pytest.mark.parametrize("route", ["quantize", "convert", "save_pretrained"])
def test_every_route_writes_the_refusal(route, root, ours, tmp_path, monkeypatch):
    """The unguarded folder is what earlier releases wrote."""
    earlier, output = root / "granite experts, unguarded", tmp_path / "output"
    if route == "quantize":
        main(["quantize", str(models.saved(tmp_path / "dense", "granite_moe")), "--method", "rtn", "-o", str(output)])
    elif route == "convert":
        main(["convert", str(earlier), "-o", str(output), "--packed"])
    else:
        hq.load(earlier).save_pretrained(output)
    monkeypatch.setenv("HF_QUANT_DISABLE", "1")
    with pytest.raises(ValueError, match="import_hf_quant_plugin"):
        tf.AutoModelForCausalLM.from_pretrained(output)


@pytest.mark.parametrize("name", ["granite experts", "a cache that it does not find"])
def test_a_config_with_the_refusal_serves_as_a_recipe(name, root, ours):
    model = tiny("llama")
    hq.quantize(model, root / name / "config.json", dataset=models.token_rows(), progress=False)
    assert 0 < models.distance(models.logits(model), models.logits(tiny("llama"))) < 0.6
