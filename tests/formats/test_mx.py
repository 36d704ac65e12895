"""The MX formats against compressed-tensors."""

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, compute_dynamic_scales_and_zp
from support import models
from support.packing import edited, pack
from support.stock import stock_logits

from hf_quant_plugin import CheckpointError, load, quantize
from hf_quant_plugin.checkpoint.inspection import inspect_checkpoint
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.formats.activations import fake_quantize_activations
from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.formats.storage import decode, encode
from hf_quant_plugin.make.algorithms.observers import GridRule, round_to_nearest
from hf_quant_plugin.make.recipes.load_recipe import load_recipe


def values():
    """Rows whose sizes span many powers of two."""
    return torch.randn(64, 256, generator=torch.Generator().manual_seed(0)) * torch.logspace(-8, 4, 64)[:, None]


@pytest.mark.parametrize("preset", ["MXFP6A16", "MXFP8A16"])
def test_weights_are_stored_as_compressed_tensors_stores_them(preset):
    weight, scheme, theirs = values(), PRESETS[preset], preset_name_to_scheme(preset, ["Linear"])
    groups = weight.unflatten(1, (-1, 32))
    scale, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), theirs.weights)
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    expected = compressor.compress({"weight": weight, "weight_scale": scale}, theirs)
    stored = encode(scheme, round_to_nearest(weight, GridRule(scheme.weights, torch.float32)), torch.float32)
    assert stored.keys() == expected.keys()
    for name, tensor in stored.items():
        assert (tensor.dtype, tensor.shape) == (expected[name].dtype, expected[name].shape)
    # The bytes may differ in the sign of a zero.
    ours = decode(scheme, stored, 256).dequantize()
    assert torch.equal(decode(scheme, expected, 256).dequantize(), ours)
    assert torch.equal(compressor.decompress(stored, theirs)["weight"].float(), ours)


@pytest.mark.parametrize("columns", [1, 5, 34, 99])
def test_mxfp6_packs_any_width(columns):
    scheme = PRESETS["MXFP6A16"]
    weight = round_to_nearest(values()[:, :columns], GridRule(scheme.weights, torch.float32))
    assert torch.equal(decode(scheme, encode(scheme, weight, torch.float32), columns).codes, weight.codes)


@pytest.mark.filterwarnings("ignore::hf_quant_plugin.FallbackWarning")
def test_mxfp6_runs_on_the_reference(tmp_path):
    model = models.tiny(num_hidden_layers=1)
    dense, size = models.logits(model), sum(p.numel() for name, p in model.named_parameters() if "proj" in name)
    quantize(model, "MXFP6A8", dataset=models.tokens(8, 64), progress=False)
    model.save_pretrained(tmp_path)
    assert 0 < models.distance(models.logits(model), dense) < 0.1
    assert torch.equal(models.logits(load(tmp_path)), models.logits(model))
    (group,) = inspect_checkpoint(CheckpointSource.of(tmp_path)).groups
    assert (group.weights, group.bits_per_weight) == (size, 6.25)


@pytest.mark.parametrize("preset", ["MXFP4", "MXFP8"])
def test_inputs_are_rounded_as_compressed_tensors_rounds_them(preset):
    x, theirs = values()[None], preset_name_to_scheme(preset, ["Linear"]).input_activations
    expected = fake_quantize(x, *compute_dynamic_scales_and_zp(x, theirs, None), theirs)
    assert torch.equal(fake_quantize_activations(x, PRESETS[preset].input_activations, {}), expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::hf_quant_plugin.FallbackWarning")
def test_every_method_writes_mxfp8_that_reloads_here_and_in_stock_transformers(tmp_path):
    recipes = ["MXFP8", "MXFP8A16"]
    for method, more in {"Quantization": {}, "GPTQ": {}, "AWQ": {"n_grid": 2}, "TEQ": {"steps": 2}}.items():
        recipes.append({f"{method}Modifier": {"scheme": "MXFP8A16", "ignore": ["lm_head"], **more}})
    folders, ours = [tmp_path / str(number) for number in range(len(recipes))], []
    for folder, recipe in zip(folders, recipes, strict=True):
        model = models.tiny(num_hidden_layers=1)
        dense = models.logits(model)
        quantize(model, recipe, dataset=models.tokens(8, 64), progress=False)
        model.save_pretrained(folder)
        ours.append(models.logits(model))
        assert 0 < models.distance(ours[-1], dense) < 0.1
        assert torch.equal(models.logits(load(folder)), ours[-1])
        assert load_recipe(folder).quantizers[0].config_groups.popitem()[1].weights.grid.name == "mxfp8"
    for recipe, mine, theirs in zip(recipes, ours, stock_logits(folders, models.IDS), strict=True):
        assert models.distance(theirs, mine) < (2e-2 if recipe == "MXFP8" else 1e-3), recipe


def test_an_exponent_that_means_nan_is_refused(tmp_path):
    pack(models.tiny(num_hidden_layers=1), PRESETS["MXFP8"]).save_pretrained(tmp_path / "good")
    name = "model.layers.0.mlp.up_proj.weight_scale"
    with pytest.raises(CheckpointError, match=name):
        load(edited(tmp_path / "good", tmp_path / "bad", lambda state: state[name][0].fill_(255)))
