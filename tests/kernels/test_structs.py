"""The C code refuses every description and call whose numbers do not fit the memory behind them."""

import pytest
import torch
from support import models, packing
from support.kernel_cases import SCHEMES, random_layer

from hf_quant_plugin.kernels import c_structs, native
from hf_quant_plugin.kernels.c_layer import packed_layout
from hf_quant_plugin.nn.block import block_statuses

ABSURD = (-(2**63), -1, 2**25 + 1, 2**63 - 1)


def integer_fields(struct):
    return [name for name, (kind, _, _) in c_structs.LAYOUTS[struct][1].items() if kind == "i64"]


def resized(buffer, size):
    address, _, kind = buffer
    return address, size, kind


@pytest.fixture(scope="module")
def layer():
    scheme = SCHEMES["int4-g32-zeros"]
    layout = packed_layout(scheme, random_layer(scheme, 40, 128), 128, None)
    yield layout.to_struct()


@pytest.fixture(scope="module")
def block():
    """The arguments with which a mixture's block was planned, and those with which it decoded a token."""
    model = packing.pack(models.tiny("qwen3_moe", num_hidden_layers=1), packing.int_scheme(), backend="auto")
    seen = {}

    def recording(function):
        def record(*arguments):
            seen[function.__name__] = arguments
            return function(*arguments)

        return record

    with pytest.MonkeyPatch.context() as patch:
        for function in (native.extension.plan_block, native.extension.run_block):
            patch.setattr(native.extension, function.__name__, recording(function))
        block_statuses(model)
        ids = torch.tensor([[0, 5], [6, 7]])
        model.generate(ids, attention_mask=ids > 0, min_new_tokens=2, max_new_tokens=2)
    yield seen["plan_block"], seen["run_block"]


@pytest.mark.parametrize("field", [name for name in integer_fields("hfq_layer") if name != "input_symmetric"])
def test_a_layer_with_an_absurd_number(layer, field):
    for value in ABSURD:
        with pytest.raises(ValueError):
            native.extension.plan("portable", layer._replace(**{field: value}))


@pytest.mark.parametrize("field", ["weight", "scale", "zero_point"])
def test_a_tensor_of_an_unknown_type(layer, field):
    address, size, _ = getattr(layer, field)
    for kind in (*ABSURD, 8):
        with pytest.raises(ValueError):
            native.extension.plan("portable", layer._replace(**{field: (address, size, kind)}))


def test_a_struct_of_another_form(layer):
    for damaged in (layer[:-1], (*layer, 0), list(layer), layer._replace(rows=1.5), layer._replace(weight=(1, 2))):
        with pytest.raises(TypeError):
            native.extension.plan("portable", damaged)
    with pytest.raises(OverflowError):
        native.extension.plan("portable", layer._replace(rows=2**64 + layer.rows))


@pytest.mark.parametrize("field", integer_fields("hfq_block"))
def test_a_block_with_an_absurd_number(block, field):
    isa, description, experts = block[0]
    for value in ABSURD:
        with pytest.raises(ValueError):
            native.extension.plan_block(isa, description._replace(**{field: value}), experts)


def test_a_block_whose_parts_do_not_fit(block):
    isa, description, experts = block[0]
    norm = description.before[0]
    short_norm = norm._replace(weight=resized(norm.weight, 4))
    with pytest.raises(ValueError, match="expert_count"):
        native.extension.plan_block(isa, description, experts[1:])
    with pytest.raises(ValueError, match="router"):
        native.extension.plan_block(isa, description._replace(top_k=len(experts) + 1), experts)
    with pytest.raises(ValueError, match="norm"):
        native.extension.plan_block(isa, description._replace(before=(short_norm, norm)), experts)
    with pytest.raises(TypeError, match="before"):
        native.extension.plan_block(isa, description._replace(before=(norm,) * 3), experts)


@pytest.mark.parametrize("field", [name for name in integer_fields("hfq_block_call") if name != "threads"])
def test_a_call_with_an_absurd_number(block, field):
    plan, _, call = block[1]
    for value in ABSURD:
        with pytest.raises(ValueError):
            native.extension.run_block(plan, None, call._replace(**{field: value}))


@pytest.mark.parametrize("field", ["x", "out", "cosines", "sines", "mask"])
def test_a_call_with_a_tensor_of_another_size(block, field):
    plan, _, call = block[1]
    for size in ABSURD:
        with pytest.raises(ValueError):
            native.extension.run_block(plan, None, call._replace(**{field: resized(getattr(call, field), size)}))


@pytest.mark.parametrize("field", ["keys", "values"])
def test_a_call_that_would_leave_the_cache(block, field):
    plan, _, call = block[1]
    states = getattr(call, field)
    damaged = [states._replace(buffer=resized(states.buffer, size)) for size in (-(2**63), -1, 64)]
    for value in ABSURD:
        damaged.append(states._replace(strides=(value, states.strides[1])))
        damaged.append(states._replace(strides=(states.strides[0], value)))
    for each in damaged:
        with pytest.raises(ValueError):
            native.extension.run_block(plan, None, call._replace(**{field: each}))
