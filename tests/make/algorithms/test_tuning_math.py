"""The gradients and steps of AutoRound and QAD, against autograd and plain formulas."""

import pytest
import torch

from hf_quant_plugin.formats.grids import global_scale_for
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme
from hf_quant_plugin.formats.storage import decode, encode
from hf_quant_plugin.make.algorithms.autoround import AutoRound
from hf_quant_plugin.make.algorithms.observers import GridRule, round_to_nearest
from hf_quant_plugin.make.algorithms.qad import Qad
from hf_quant_plugin.make.algorithms.trainable import TrainableWeight

GRIDS = {
    "int4": {"num_bits": 4, "group_size": 32},
    "int3_asymmetric_ragged": {"num_bits": 3, "group_size": 40, "symmetric": False},
    "int2_channel": {"num_bits": 2, "strategy": "channel"},
    "int8_tensor": {"num_bits": 8},
    "g_idx": {"num_bits": 4, "group_size": 32, "actorder": "group"},
    "fp8_block_ragged": {"type": "float", "strategy": "block", "block_structure": (16, 64)},
    "nvfp4": {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16},
    "mxfp4": {"type": "float", "num_bits": 4, "group_size": 32},
}


class OneLayer:
    """A `Block` of one Linear, whose inputs have few strong directions."""

    seed = 0

    def __init__(self, grid, rows=8):
        torch.manual_seed(0)
        weight, args = torch.randn(24, 96), QuantArgs(**GRIDS[grid])
        rule = GridRule(
            args, torch.bfloat16, global_scale_for(2 * weight.abs().max()) if args.grid.has_global_scale else None
        )
        self.x = torch.randn(rows, 64, 12) @ torch.randn(12, 96)
        self.weights, self.rules, self.rows, self.trained_on = [weight], [rule], list(range(rows)), []
        order = torch.randperm(96) if args.actorder else torch.arange(96)
        self.start = [start := round_to_nearest(weight[:, order], rule)]
        if args.actorder:
            start.codes, start.g_idx = start.codes[:, order.argsort()], start.g_idx[order.argsort()]

    def shuffled(self, rows, generator):
        return [rows[index] for index in torch.randperm(len(rows), generator=generator)]

    def error(self, values, rows):
        return (self.x[rows] @ (values - self.weights[0]).T).square().mean()

    def loss(self, weights, rows):
        return self.error(weights[0].dequantize(), rows).item()

    def gradients(self, values, rows):
        self.trained_on.append(rows)
        return [torch.func.grad(self.error)(values[0], rows)]


@pytest.mark.parametrize("grid", GRIDS)
def test_gradients_equal_autograd_of_a_plain_implementation(grid):
    block = OneLayer(grid)
    layer, start = TrainableWeight(block.weights[0], block.start[0]), block.start[0]
    assert torch.equal(layer.values(), start.dequantize())
    offset, upstream = torch.rand(24, 96) - 0.5, torch.randn(24, 96)
    layer.offset, layer.scale = layer.tile(offset), layer.scale * 0.5  # so that many values are clipped

    weight, scale = block.weights[0].clone().requires_grad_(), (start.scale * 0.5).requires_grad_()
    zero_point = (torch.zeros_like(scale) if start.zero_point is None else start.zero_point.clone()).requires_grad_()
    codes = offset + weight / start.spread(scale) + start.spread(zero_point)
    if start.args.type == "int":
        codes = (codes + (codes.round() - codes).detach()).clamp(*start.args.grid.code_range)
    else:
        codes = codes.clamp(*start.args.grid.code_range)
        codes = codes + (start.args.grid.round(codes.detach()) - codes).detach()
    values = (codes - start.spread(zero_point)) * start.spread(scale)
    values.backward(upstream)

    torch.testing.assert_close(layer.values(), values.detach())
    of_weight, of_log_scale, of_zero_point = layer.backward(layer.values(), upstream)
    assert 0 < (weight.grad == 0).sum() < weight.numel()
    torch.testing.assert_close(layer.untile(of_weight), weight.grad)
    torch.testing.assert_close(of_log_scale[..., 0], scale.grad * scale.detach(), atol=1e-3, rtol=1e-3)
    if start.zero_point is not None:
        torch.testing.assert_close(of_zero_point[..., 0], zero_point.grad, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("modifier", [AutoRound(iters=60, batch_size=2), Qad(lr=3e-3, num_epochs=12)], ids=type)
@pytest.mark.parametrize("grid", GRIDS)
def test_tuning_lowers_the_loss_and_its_result_can_be_stored(grid, modifier):
    block = OneLayer(grid)
    if isinstance(modifier, Qad):  # Adam's rate is in the weights' own unit
        modifier = modifier.model_copy(
            update={"lr": block.start[0].dequantize().sub(block.weights[0]).std().item() / 20}
        )
    (result,) = modifier.tune(block)
    assert block.loss([result], block.rows) < 0.8 * block.loss(block.start, block.rows)
    scheme = Scheme(weights=result.args)
    assert (result.scale > 0).all()
    assert torch.equal(decode(scheme, encode(scheme, result, torch.bfloat16), 96).dequantize(), result.dequantize())


def test_training_starts_from_codes_that_are_not_the_nearest():
    block = OneLayer("int4")
    block.start[0].codes[:, ::3] = block.start[0].codes[:, ::3].add(1).clamp(max=7)
    assert torch.equal(TrainableWeight(block.weights[0], block.start[0]).quantized().codes, block.start[0].codes)


def test_autoround_takes_iters_steps_of_batch_size_rows_and_every_row_in_turn():
    AutoRound(iters=6, batch_size=4).tune(block := OneLayer("int4"))
    assert list(map(len, block.trained_on)) == [4] * 6
    assert sorted(row for rows in block.trained_on for row in rows) == sorted(block.rows * 3)


def test_qad_holds_rows_out_and_keeps_the_start_if_no_epoch_is_better():
    block = OneLayer("int4", rows=10)
    qad = Qad(lr=1, num_epochs=2, gradient_accumulation_steps=3, validation_fraction=0.25, weight_decay=1)
    assert qad.tune(block) is block.start
    assert list(map(len, block.trained_on)) == [3, 3, 1] * 2
    assert len({row for rows in block.trained_on for row in rows}) == 7
