"""The C code refuses every description and call whose numbers do not fit the memory behind them."""

import contextlib

import peft
import pytest
import torch
from support import fusing
from support.kernel_cases import SCHEMES, random_layer

from hf_quant_plugin.kernels import c_structs, native
from hf_quant_plugin.kernels.c_layer import packed_layout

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


@pytest.fixture(scope="module", params=["qwen3_moe", "qwen3_5_text"])
def seen(request):
    """The arguments of a call of each C function. The memory that they name may be gone, so none may run again."""
    model, _ = fusing.pair(request.param)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["o_proj", "out_proj"])).eval()
    found = {}

    def recording(function):
        def record(*arguments):
            found.setdefault(function.__name__, []).append(arguments)
            return function(*arguments)

        return record

    with pytest.MonkeyPatch.context() as patch:
        for name in ("plan_block", "run_block", "plan_decoder", "run_decoder"):
            patch.setattr(native.extension, name, recording(getattr(native.extension, name)))
        fusing.generate(model, count=3)
        decoders = {name: found[name][-1] for name in ("plan_decoder", "run_decoder")}
        fusing.generate(model, count=2, output_hidden_states=True)
    # The last but one has the delta rule, if the model has one.
    yield decoders | {name: found[name][-2] for name in ("plan_block", "run_block")}


def damaged(struct, value, damage):
    """Each copy of a struct in which `damage` has changed one field that is in use, at any depth, with its path."""
    for name, (kind, _, count) in c_structs.LAYOUTS[struct][1].items():
        given = getattr(value, name)
        for index, item in enumerate(given or () if count > 1 else [given]):
            if item is None or kind in ("hfq_layer", "double"):
                continue
            changes = [("", each) for each in damage(kind, item)]
            if kind not in ("i64", "hfq_buffer"):
                changes = damaged(kind, item, damage)
            for path, each in changes:
                each = each if count == 1 else (*given[:index], each, *given[index + 1 :])
                yield f"{name}.{path}", value._replace(**{name: each})


def absurd(kind, value):
    return ABSURD if kind == "i64" else [resized(value, size) for size in (*ABSURD, 0)] if kind == "hfq_buffer" else ()


def accepted(function, struct, value):
    """The paths of the fields in which an absurd number or size is not refused."""
    found = set()
    for path, each in damaged(struct, value, absurd):
        with contextlib.suppress(ValueError):
            function(each)
            found.add(path.rstrip(".").rpartition(".")[2])
    return found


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


def test_a_block_with_an_absurd_number_or_size(seen):
    isa, block, experts = seen["plan_block"]
    # These two are flags, for which any number will do.
    assert accepted(lambda each: native.extension.plan_block(isa, each, experts), "hfq_block", block) == {
        "centers",
        "sums",
    }


def test_a_block_whose_parts_do_not_fit(seen):
    isa, block, experts = seen["plan_block"]
    with pytest.raises(ValueError, match="expert_count"):
        native.extension.plan_block(isa, block, (*experts, None))
    with pytest.raises(TypeError, match="before"):
        native.extension.plan_block(isa, block._replace(before=(block.before[0],) * 3), experts)


def test_a_call_with_an_absurd_number_or_size(seen):
    plan, _, call = seen["run_block"]
    for path, each in damaged("hfq_block_call", call._replace(threads=None), absurd):
        # The size of the keys and values is only an upper bound.
        if not (path.endswith("buffer.") and max(each.keys.buffer[1], each.values.buffer[1]) > 2**25):
            with pytest.raises(ValueError):
                native.extension.run_block(plan, None, each)


def test_a_decoder_with_an_absurd_number_or_size(seen):
    isa, decoder, blocks, memories = seen["plan_decoder"]
    plan, _, call = seen["run_decoder"]
    ids = torch.tensor([5, 6])
    call = call._replace(ids=(ids.data_ptr(), ids.nbytes, -1), threads=None)

    def run(decoder=decoder, memory=memories[0], call=call):
        made = native.extension.plan_decoder(isa, decoder, blocks, (memory, *memories[1:]))
        native.extension.run_decoder(made, None, call)

    for argument, struct, value in [
        ("decoder", "hfq_decoder", decoder._replace(norm=None)),
        ("memory", "hfq_block_memory", memories[0]),
        ("call", "hfq_decoder_call", call),
    ]:
        for path, each in damaged(struct, value, absurd):
            if not (path.endswith("buffer.") and max(each.keys.buffer[1], each.values.buffer[1]) > 2**25):
                with pytest.raises(ValueError):
                    run(**{argument: each})
    for token in (-1, 99):
        ids[1] = token
        with pytest.raises(ValueError, match="table"):
            native.extension.run_decoder(plan, None, call)
