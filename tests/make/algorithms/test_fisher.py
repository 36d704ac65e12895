"""The factors of the predicted KL, against what they stand for."""

import pytest
import torch

from hf_quant_plugin.make.algorithms.fisher import add_rows, held_out_costs, token_energy
from hf_quant_plugin.make.algorithms.statistics import HessianFactor, shrinkage
from hf_quant_plugin.utils.ranks import Ranks


def row_sums(gradient, x, pooled=False, rows=None):
    total = torch.zeros(rows or gradient.shape[-1])
    add_rows(total, gradient, token_energy(x), pooled)
    return total


@pytest.mark.parametrize("columns", [32, 128, 512])
@pytest.mark.parametrize("shared", [0.0, 0.5])
def test_a_columns_cost_is_what_compensation_leaves_on_other_tokens(columns, shared):
    """Whether the layer has fewer inputs than the sample has tokens, or more."""
    torch.manual_seed(0)
    x = torch.randn(3072, columns) + shared * torch.randn(3072, 4) @ torch.randn(4, columns)
    calibration, other = x.split([1024, 2048])
    hessian = calibration.T @ calibration
    factor = HessianFactor.factor(hessian, 0.0, True, shrinkage(hessian.diagonal(), len(calibration)))
    # GPTQ turns an error in each column into these errors of the output.
    left = torch.linalg.solve_triangular(factor.lower / factor.lower.diagonal(), other.T[factor.order], upper=False)
    predicted = held_out_costs(calibration[:128], True, Ranks.alone())
    assert 0.8 < predicted.mean() / left.square().mean() < 1.55


def test_without_compensation_a_column_costs_its_mean_square():
    torch.manual_seed(0)
    x = torch.randn(64, 256) * torch.linspace(0, 2, 256)
    torch.testing.assert_close(held_out_costs(x, False, Ranks.alone()), x.square().mean(0), atol=1e-4, rtol=1e-4)


def test_the_two_factors_give_the_squared_gradient_of_the_weight():
    """Also where the tokens with large gradients have small inputs, as attention sinks do."""
    torch.manual_seed(0)
    x, gradient = torch.randn(2, 100, 48), torch.randn(2, 100, 24)
    x[:, 0] /= 20
    gradient[:, 0] *= 30
    exact = torch.einsum("btn,btk->n", gradient.square(), x.square())
    predicted = row_sums(gradient, x) * held_out_costs(x.flatten(0, 1), False, Ranks.alone()).sum()
    torch.testing.assert_close(predicted, exact, atol=0, rtol=1e-3)
    torch.testing.assert_close(row_sums(gradient, x, rows=1)[0], row_sums(gradient, x).sum())


def test_one_token_decides_alone_only_if_the_output_is_pooled():
    x, gradient = torch.ones(500, 8), torch.ones(500, 4)
    gradient[0] = 1000
    assert 500 < row_sums(gradient, x)[0] < 550
    assert row_sums(gradient, x, pooled=True)[0] == pytest.approx(1000**2 + 499)


@pytest.mark.parametrize("tokens", [0, 1, 50])
def test_tokens_without_input_or_gradient_leave_the_sums_finite(tokens):
    gradient = torch.zeros(tokens, 4)
    assert not row_sums(gradient, torch.ones(tokens, 8)).any()
    gradient[:1] = 2
    assert row_sums(gradient, torch.zeros(tokens, 8)).tolist() == [4.0 * bool(tokens)] * 4
