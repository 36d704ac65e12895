"""The observers that search, against their formulas on compressed-tensors' own rounding."""

import pytest
import torch
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams
from support import models

from hf_quant_plugin import quantize
from hf_quant_plugin.formats.grids import global_scale_for
from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.make.algorithms.observers import GridRule, round_to_nearest

EXPANDED = [1.8 * (1 - index / 200) for index in range(111)]
SHRUNK = [1 - index / 100 for index in range(20)]
HALVED = [2.0**-index for index in range(7)]


@pytest.mark.parametrize(
    ("preset", "observer", "options", "factors"),
    [
        ("NVFP4", "nvfp4_expanded_mse", {}, EXPANDED),
        ("NVFP4", "fouroversix", {}, EXPANDED),
        ("NVFP4", "nvfp4_expanded_imatrix", {"magnitude_normalization": True}, EXPANDED),
        ("NVFP4", "mse", {}, SHRUNK),
        ("MXFP4", "nvfp4_expanded_imatrix", {}, HALVED),
        ("W4A16", "nvfp4_expanded_mse", {}, EXPANDED),
        ("W4A16_ASYM", "mse", {"magnitude_normalization": True}, SHRUNK),
        ("W2A16", "mse", {"grid_type": "exponential", "maxshrink": 0.8}, [1, 0.5, 0.25, 0.21]),
    ],
)
def test_each_group_gets_the_range_with_the_least_loss(preset, observer, options, factors):
    noise = torch.Generator().manual_seed(0)
    weight, power = torch.randn(32, 256, generator=noise), torch.randn(256, generator=noise).mul(2).exp()
    args = PRESETS[preset].weights.replace(observer=observer, observer_kwargs=options)
    global_scale = global_scale_for(1.8 * weight.abs().max()) if args.grid.has_global_scale else None
    theirs, groups = preset_name_to_scheme(preset, ["Linear"]).weights, weight.unflatten(1, (-1, args.group_size))
    emphasis = power.view(-1, args.group_size) if "imatrix" in observer else 1
    if options.get("magnitude_normalization"):
        emphasis = emphasis * (groups**2 + groups.abs().amax(-1, keepdim=True) ** 2).sqrt()

    def loss(rounded):
        return ((rounded.view_as(groups) - groups).abs() ** 2.4 * emphasis).sum(-1)

    def candidate(factor):
        grid = calculate_qparams(groups.amin(-1) * factor, groups.amax(-1) * factor, theirs, global_scale)
        return fake_quantize(weight, *grid, theirs, global_scale=global_scale)

    least = torch.stack([loss(candidate(factor)) for factor in factors]).amin(0)
    ours = round_to_nearest(weight, GridRule(args, torch.float32, global_scale), power).dequantize()
    torch.testing.assert_close(loss(ours), least, rtol=1e-4, atol=0)
    assert least.sum() < loss(candidate(1)).sum()


def test_the_global_scale_leaves_room_for_expanded_ranges():
    model = models.tiny(num_hidden_layers=1)
    peak = model.model.layers[0].mlp.down_proj.weight.abs().max().item()
    recipe = {"QuantizationModifier": {"scheme": "NVFP4A16", "weight_observer": "fouroversix"}}
    quantize(model, recipe, progress=False)
    assert model.model.layers[0].mlp.down_proj.weight_global_scale.item() == pytest.approx(448 * 6 / (1.8 * peak))


def test_the_imatrix_observer_reads_the_data():
    scales = []
    for observer in ("nvfp4_expanded_mse", "nvfp4_expanded_imatrix"):
        model = models.tiny(num_hidden_layers=1)
        recipe = {"QuantizationModifier": {"scheme": "NVFP4A16", "weight_observer": observer}}
        quantize(model, recipe, dataset=models.tokens(), progress=False)
        scales.append(model.model.layers[0].mlp.down_proj.weight_scale.float())
    assert not torch.equal(*scales)
