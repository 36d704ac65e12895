"""Products in each fast precision, and Realign on them, against float32. Every precision runs on any CPU."""

import pytest
import torch
from support import models

from hf_quant_plugin.formats.scheme import QuantArgs
from hf_quant_plugin.make.algorithms import products
from hf_quant_plugin.make.algorithms.drift import DriftCorrection, DriftSum
from hf_quant_plugin.make.algorithms.modifier import Layers
from hf_quant_plugin.make.algorithms.observers import GridRule
from hf_quant_plugin.make.algorithms.products import FastMatrix
from hf_quant_plugin.make.algorithms.realign import Realign
from hf_quant_plugin.make.algorithms.statistics import HessianFactor, InputStatistics
from hf_quant_plugin.utils.ranks import Ranks

FAST = ["bfloat16", "int8"]


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("precision", FAST)
@pytest.mark.parametrize("columns", [256, 301])
def test_a_fast_product_is_within_a_percent_and_leaves_its_operands_alone(precision, columns):
    matrix, x = normal(260, columns) * normal(260, 1, seed=1).mul(3).exp(), normal(2, 9, columns, seed=2)
    matrix[5] = 0
    before = matrix.clone()
    fast = FastMatrix(matrix, precision)
    assert fast.precision == precision
    error = (fast.multiply(x) - x @ matrix.T).flatten(0, 1).norm(dim=0)
    assert (error <= 0.02 * (x @ matrix.T).flatten(0, 1).norm(dim=0)).all()
    assert torch.equal(matrix, before)
    total = torch.ones(9, 100)
    fast.add_product(total, x[0], slice(100))
    assert models.distance(total, 1 + x[0] @ matrix[:100].T) < 0.01


@pytest.mark.parametrize("precision", FAST)
def test_small_matrices_stay_exact(precision):
    matrix, x = normal(64, 300), normal(5, 300, seed=1)
    assert torch.equal(FastMatrix(matrix, precision).multiply(x), x @ matrix.T)


@pytest.mark.parametrize("rows", [40, 300], ids=["through the weights", "through the inputs"])
def test_a_drift_without_noise_is_corrected_by_least_squares(rows):
    weight, half = normal(rows, 300), normal(600, 300, seed=1)
    z = torch.cat([half, half])  # Equal halves have no contrast.
    difference = z @ normal(300, 300, seed=2) / 100
    drift = DriftSum(weight.shape, weight.__getitem__, False, "float32")
    drift.add(drift.gaps(difference), FastMatrix(z.T, "float32"))
    factor = HessianFactor.factor(z.T @ z, 0.0, True)
    found = DriftCorrection(drift, factor.lower, factor.order, "float32")(weight[10:], 10)
    assert models.distance(found, torch.linalg.lstsq(z, difference @ weight[10:].T).solution.T) < 1e-3


@pytest.mark.parametrize("precision", FAST)
def test_realign_loses_nothing_in_a_fast_precision_despite_outliers(precision, monkeypatch):
    monkeypatch.setattr(products, "_NARROWEST_INPUTS", 0)
    weight = normal(256, 320) * 0.05
    x = normal(2048, 320, seed=1) @ (torch.eye(320) + 0.1 * normal(320, 320, seed=2))
    x[:, ::64] += 30  # channels that are always large, as in GPT-2
    x[::512, 7] = 1000  # the massive activations of attention sinks
    z = x + x @ normal(320, 320, seed=3) * 0.002

    def loss(precision):
        statistics = InputStatistics(320, x.device, {"hessian"}, precision)
        statistics.drift = DriftSum(weight.shape, weight.__getitem__, True, precision)
        for dense, quantized in zip(x.split(1024), z.split(1024), strict=True):
            statistics.add(quantized, statistics.drift.gaps(dense - quantized))
        statistics.reduce(Ranks.alone())
        rule = GridRule(QuantArgs(num_bits=4, group_size=64, actorder="weight"), torch.float32)
        (result,) = Realign().quantize(Layers([weight], [rule], statistics))
        return (z @ result.dequantize().T - x @ weight.T).square().sum()

    assert loss(precision) < 1.05 * loss("float32")
