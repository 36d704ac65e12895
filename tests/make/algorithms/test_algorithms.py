"""Each algorithm against its paper's formulas, or against compressed-tensors."""

from dataclasses import replace

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import fake_quantize as peer_fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams
from hypothesis import given
from hypothesis import strategies as st

from hf_quant_plugin.formats.activations import fake_quantize_activations
from hf_quant_plugin.formats.grids import global_scale_for
from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.formats.scheme import QuantArgs
from hf_quant_plugin.formats.storage import decode, encode
from hf_quant_plugin.make.algorithms.awq import Awq
from hf_quant_plugin.make.algorithms.drift import DriftSum
from hf_quant_plugin.make.algorithms.equalize import balance
from hf_quant_plugin.make.algorithms.gptq import Gptq
from hf_quant_plugin.make.algorithms.modifier import BalanceLayers
from hf_quant_plugin.make.algorithms.observers import DoubleQuant, GridRule, round_to_nearest
from hf_quant_plugin.make.algorithms.realign import Realign
from hf_quant_plugin.make.algorithms.rtn import Rtn
from hf_quant_plugin.make.algorithms.smoothquant import SmoothQuant
from hf_quant_plugin.make.algorithms.statistics import InputStatistics, add_gram, mirror, output_energy
from hf_quant_plugin.make.algorithms.teq import SmoothedQuantization
from hf_quant_plugin.utils.ranks import Ranks

INT4 = QuantArgs(num_bits=4, group_size=32)
INT8 = INT4.replace(num_bits=8, actorder="weight")
#: With GPTQ's damping.
REALIGN = Realign(shrink_hessian=False)


def problem(seed=0, rows=24, width=160, tokens=600):
    """A weight, and correlated inputs whose channels' sizes are the same spectrum for every seed."""
    noise = torch.Generator().manual_seed(seed)
    mixing = torch.eye(width) + 0.2 * torch.randn(width, width, generator=noise)
    sizes = torch.special.ndtri((torch.arange(width) + 0.5) / width).exp()[torch.arange(width) * 37 % width]
    x = torch.randn(tokens, width, generator=noise) @ mixing * sizes
    return torch.randn(rows, width, generator=noise) * 0.05, x


def rule_for(weight, args):
    return GridRule(
        args, torch.float32, global_scale_for(weight.abs().max() * 1.6) if args.grid.has_global_scale else None
    )


def layers(weight, x, args=INT4, inputs=None, gaps=None):
    statistics = InputStatistics(x.shape[1], x.device, {"channels", "hessian", "sample"})
    if gaps is not None:
        statistics.drift = DriftSum(weight.shape, weight.__getitem__, True, "float32")
    statistics.add(x, gaps)
    statistics.reduce(Ranks.alone())
    return BalanceLayers(
        [weight], [rule_for(weight, args)], statistics, inputs, torch.clone, torch.clone, Ranks.alone()
    )


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("bits", [3, 4, 8])
def test_nearest_matches_compressed_tensors(bits, symmetric):
    weight, _ = problem()
    peer = QuantizationArgs(num_bits=bits, group_size=32, symmetric=symmetric)
    groups = weight.unflatten(1, (-1, 32))
    expected = peer_fake_quantize(weight, *calculate_qparams(groups.amin(-1), groups.amax(-1), peer), peer)
    ours = round_to_nearest(weight, rule_for(weight, INT4.replace(num_bits=bits, symmetric=symmetric)))
    torch.testing.assert_close(ours.dequantize(), expected)


@given(
    st.sampled_from(sorted(PRESETS)),
    st.integers(1, 9),
    st.integers(1, 5),
    st.sampled_from([torch.float16, torch.bfloat16]),
)
def test_what_is_rounded_is_what_is_stored(name, rows, groups, dtype):
    scheme, weight = PRESETS[name], problem(rows=rows, width=32 * groups, tokens=1)[0]
    rule = GridRule(scheme.weights, dtype, rule_for(weight, scheme.weights).global_scale)
    result = round_to_nearest(weight, rule)
    assert (result.scale > 0).all()
    assert torch.equal(decode(scheme, encode(scheme, result, dtype), 32 * groups).dequantize(), result.dequantize())


def test_gram_in_panels_is_the_full_product():
    x, total = problem(width=700, tokens=40)[1], torch.zeros(700, 700)
    add_gram(total, x[:25])
    add_gram(total, x[25:])
    torch.testing.assert_close(mirror(total), x.T @ x, rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("by_activation", [False, True])
@pytest.mark.parametrize("block_size", [7, 128])
def test_gptq_is_algorithm_1_of_the_paper(by_activation, block_size):
    weight, x = problem()
    hessian = x.T @ x
    scale = (weight.unflatten(1, (-1, 32)).abs().amax(-1) / 7.5).repeat_interleave(32, 1).double()
    order = hessian.diagonal().argsort(descending=True) if by_activation else torch.arange(160)
    damped = (hessian + 0.01 * hessian.diagonal().mean() * torch.eye(160))[order][:, order].double()
    upper, w = torch.linalg.cholesky(damped.inverse(), upper=True), weight[:, order].double()
    expected = torch.empty_like(w)
    for i, column in enumerate(order):
        expected[:, column] = (w[:, i] / scale[:, column]).round().clamp(-8, 7)
        w[:, i:] -= ((w[:, i] - expected[:, column] * scale[:, column]) / upper[i, i])[:, None] * upper[i, i:]
    args = INT4.replace(actorder="weight") if by_activation else INT4
    (result,) = Gptq(block_size=block_size).quantize(layers(weight, x, args))
    # A tie that float32 breaks the other way changes the rest of its row.
    assert (result.codes == expected).all(1).float().mean() >= 0.75


@pytest.mark.parametrize(
    "args",
    [INT4, INT4.replace(symmetric=False), INT4.replace(actorder="group")]
    + [PRESETS[name].weights for name in ("W8A8", "FP8", "FP8_BLOCK", "NVFP4", "MXFP4")],
    ids=str,
)
def test_each_method_beats_the_one_before(args):
    weight, x = problem(rows=512)
    results = (method.quantize(layers(weight, x, args))[0] for method in (Rtn(), Gptq(), REALIGN))
    nearest, published, ours = (output_energy(result.dequantize() - weight, x.T @ x) for result in results)
    assert ours < published < nearest


def test_realign_undoes_a_linear_error_in_its_inputs():
    weight, x = problem(width=32)[0], torch.randn(4000, 32, generator=torch.Generator().manual_seed(1))
    z = x * torch.linspace(0.8, 1.2, 32)
    (result,) = REALIGN.quantize(layers(weight, z, INT8, gaps=(x - z) @ weight.T))
    wanted = x @ weight.T
    assert (z @ result.dequantize().T - wanted).norm() < 0.1 * (z @ weight.T - wanted).norm()


def test_realign_does_not_chase_drift_that_is_only_noise():
    weight, z = problem(rows=256, width=64, tokens=200)
    gap = torch.randn(200, 256, generator=torch.Generator().manual_seed(1))
    drift, hessian = gap.T @ z, z.T @ z
    (result,) = REALIGN.quantize(layers(weight, z, INT8, gaps=gap))
    least_squares = drift @ hessian.inverse()
    assert output_energy(result.dequantize() - weight, hessian) < 0.1 * output_energy(least_squares, hessian)


@pytest.mark.parametrize("preset", ["W4A16", "W8A8", "NVFP4"])
def test_equalizing_lowers_the_error_of_weights_and_inputs_together(preset):
    (weight, x), scheme = problem(rows=96, width=256), PRESETS[preset]
    x[:, ::32] = 60 * x[:, ::32] / x[:, ::32].std(0)

    def error(scale):
        inputs, scaled = x / scale, weight * scale
        if scheme.input_activations:
            inputs = fake_quantize_activations(
                inputs, scheme.input_activations, {"input_global_scale": global_scale_for(inputs.abs().max())}
            )
        return (
            inputs @ round_to_nearest(scaled, rule_for(scaled, scheme.weights)).dequantize().T - x @ weight.T
        ).norm()

    scale = balance(layers(weight, x, scheme.weights, scheme.input_activations), compensated=False)
    assert error(scale) < 0.85 * error(1)


def test_trying_factors_lowers_the_error_of_nvfp4_on_other_tokens():
    """Factors are tried on single channels only if no columns are tied, so tying two ordinary ones turns that off."""
    noise, scheme = torch.Generator().manual_seed(0), PRESETS["NVFP4"]
    weight, x = (torch.randn(rows, 256, generator=noise) for rows in (96, 2000))
    # Two channels of each group are large on all tokens, and only one can be its largest.
    x[:, ::16] += 30
    x[:, 1::16] += 20

    def tie_last_two(scale):
        return torch.cat([scale[:-2], scale[-2:].prod().sqrt().expand(2)])

    def error(tie):
        given = replace(layers(weight, x[:1000], scheme.weights, scheme.input_activations), tie=tie)
        scale = balance(given, compensated=True)
        (seen, unseen), scaled = (x / scale).chunk(2), weight * scale
        [result] = REALIGN.quantize(layers(scaled, seen, scheme.weights.replace(actorder="weight")))
        stored = {"input_global_scale": global_scale_for(2 * seen.abs().max())}
        output = fake_quantize_activations(unseen, scheme.input_activations, stored) @ result.dequantize().T
        return (output - x[1000:] @ weight.T).square().sum()

    assert error(torch.clone) < 0.85 * error(tie_last_two)


@pytest.mark.parametrize("duo", [False, True])
def test_awq_picks_what_forward_passes_would(duo):
    weight, x = problem(rows=96)
    # On a symmetric grid each group's largest value is a tie, which the last bit of a scale decides.
    rule, size = rule_for(weight, INT4.replace(symmetric=False)), x.abs().mean(0)
    groups = weight.abs().unflatten(1, (-1, 32))
    share = (groups / (groups.amax(-1, keepdim=True) + 1e-6)).flatten(1).mean(0)

    def loss(scale):
        return ((x / scale) @ round_to_nearest(weight * scale, rule).dequantize().T - x @ weight.T).square().sum()

    ratios = torch.linspace(0, 1, 20 - duo).tolist()
    candidates = [size**r / (share ** (1 - r) + 1e-4 if duo else 1) for r in ratios]
    candidates = [scale / (scale.max() * scale.min()).sqrt() for scale in candidates]
    found = Awq(duo_scaling=duo).smooth_scale(layers(weight, x, rule.args))
    assert loss(found).item() == pytest.approx(min(map(loss, candidates)).item(), rel=1e-3)
    assert loss(found) < 0.9 * loss(torch.ones(160))


def test_smoothquant_at_one_half_balances_both_sides():
    weight, x = problem()
    scale = SmoothQuant().smooth_scale(layers(weight, x))
    torch.testing.assert_close((x.amax(0) - x.amin(0)) / scale, 2 * (weight * scale).abs().amax(0))


def test_teq_gradient_is_the_straight_through_estimator():
    weight, x = problem()
    start = 0.3 * torch.randn(160, generator=torch.Generator().manual_seed(1))

    def by_autograd(log_scale):
        groups = (weight * log_scale.exp()).unflatten(1, (-1, 32))
        scale = groups.abs().amax(-1, keepdim=True) / 7.5
        codes = groups / scale
        return ((codes + (codes.round().clamp(-8, 7) - codes).detach()) * scale).flatten(1) / log_scale.exp()

    ours, expected = (
        torch.autograd.functional.jacobian(lambda log, f=f: (x @ (f(log) - weight).T).square().mean(), start)
        for f in (lambda log: SmoothedQuantization.apply(log, weight, rule_for(weight, INT4)), by_autograd)
    )
    assert (ours - expected).norm() < 0.02 * expected.norm()


def test_neural_compressor_grids():
    weight = torch.tensor([[-0.8, 0.35] * 16])
    scales = [
        round_to_nearest(weight, GridRule(INT4, torch.float32, full_range=full)).scale for full in (None, False, True)
    ]
    assert torch.cat(scales).flatten().tolist() == pytest.approx([0.8 / 7.5, 0.8 / 7, 0.8 / 8])
    weight = problem()[0]
    doubled = round_to_nearest(weight, GridRule(INT4, torch.float32, double_quant=DoubleQuant(3, False, 256)))
    assert 2 <= len(doubled.scale.unique()) <= 8


@pytest.mark.parametrize("observer", ["mse", "imatrix_mse"])
def test_searching_observers_lower_their_own_loss(observer):
    weight, x = problem()
    importance = x.square().mean(0) if observer == "imatrix_mse" else torch.ones(160)
    args = INT4.replace(observer=observer, observer_kwargs={"norm": 2})
    searched, plain = (
        ((round_to_nearest(weight, rule_for(weight, a), importance).dequantize() - weight).square() * importance).sum()
        for a in (args, INT4)
    )
    assert searched < 0.97 * plain
