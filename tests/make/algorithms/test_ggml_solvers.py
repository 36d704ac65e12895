"""The methods on llama.cpp's grids: what they return can be stored, and each step lowers the loss that it aims at."""

import pytest
import torch
from support.kernel_cases import GGML_SCHEMES

from hf_quant_plugin.formats import storage
from hf_quant_plugin.make.algorithms.gptq import Gptq
from hf_quant_plugin.make.algorithms.modifier import Layers
from hf_quant_plugin.make.algorithms.observers import GridRule, fit_scales, round_to_nearest
from hf_quant_plugin.make.algorithms.realign import Realign
from hf_quant_plugin.make.algorithms.rtn import Rtn
from hf_quant_plugin.make.algorithms.statistics import InputStatistics, output_energy
from hf_quant_plugin.utils.ranks import Ranks

#: A whole block and a short one.
COLUMNS = 352
#: llama.cpp's quantizer on Gaussian weights with flat importance: the squared error over `4 ** -bits per weight`.
PEER_ERRORS = {"Q2_K": 2.73, "Q3_K": 2.45, "IQ4_XS": 2.08, "IQ4_NL": 2.88, "Q4_K": 2.58, "Q5_K": 2.57, "Q6_K": 2.68}


def layers_of(name, weights):
    noise = torch.Generator().manual_seed(1)
    mixing = torch.eye(COLUMNS) + torch.randn(COLUMNS, COLUMNS, generator=noise) / 20
    statistics = InputStatistics(COLUMNS, torch.device("cpu"), {"hessian"})
    statistics.add(torch.randn(2000, COLUMNS, generator=noise) @ mixing * (torch.rand(COLUMNS, generator=noise) + 0.5))
    statistics.reduce(Ranks.alone())
    rule = GridRule(GGML_SCHEMES[name].weights.replace(actorder="weight"), torch.bfloat16)
    return Layers(weights, [rule] * len(weights), statistics)


def stored_loss(name, method, layers):
    """The loss of what a reader decodes from a method's results, which must be what the method meant."""
    loss = 0
    for weight, result in zip(layers.weights, method.quantize(layers), strict=True):
        tensors = storage.encode(GGML_SCHEMES[name], result, torch.bfloat16)
        decoded = storage.decode(GGML_SCHEMES[name], tensors, COLUMNS).dequantize()
        assert torch.equal(decoded, result.dequantize())
        loss += output_energy(decoded - weight, layers.statistics.hessian).item()
    return loss


@pytest.mark.parametrize("name", GGML_SCHEMES)
def test_each_method_stores_what_it_chose_and_beats_the_simpler_one(name):
    weights = list((0.05 * torch.randn(24, COLUMNS, generator=torch.Generator().manual_seed(0))).split([17, 7]))
    methods = Rtn(), Gptq(), Realign(sweeps=0, shrink_hessian=False), Realign(shrink_hessian=False)
    losses = [stored_loss(name, method, layers_of(name, weights)) for method in methods]
    assert losses == sorted(losses, reverse=True)
    assert losses[2] < 0.97 * losses[1]


@pytest.mark.parametrize("name", GGML_SCHEMES)
def test_rows_of_zeros_of_one_sign_and_of_any_size_keep_their_values(name):
    weight = torch.randn(6, COLUMNS, generator=torch.Generator().manual_seed(0))
    weight[0] = 0
    weight[1] = weight[1].abs()
    weight[2] = -weight[2].abs()
    weight[3] *= 1e-3
    weight[4] *= 1e3
    weight[5, 32:96] = 0
    (result,) = Realign().quantize(layers_of(name, [weight]))
    errors = (result.dequantize() - weight).norm(dim=1)
    assert (errors <= 2.0 ** (1.2 - GGML_SCHEMES[name].weights.num_bits) * weight.norm(dim=1)).all()


@pytest.mark.parametrize("name", PEER_ERRORS)
def test_searched_scales_round_gaussian_weights_as_well_as_llama_cpp(name):
    weight = torch.randn(128, 1024, generator=torch.Generator().manual_seed(0))
    rule = GridRule(GGML_SCHEMES[name].weights, torch.float32)
    error = (round_to_nearest(weight, rule, scales=fit_scales(weight, rule)).dequantize() - weight).square().mean()
    bits = 8 * storage.stored_bytes(GGML_SCHEMES[name], *weight.shape, torch.float32) / weight.numel()
    assert error * 4**bits < 1.02 * PEER_ERRORS[name]
