"""LoRA adapters inside fused blocks, against PEFT's own code on the same packed layers."""

import peft
import pytest
import torch
from support import models
from support.fusing import PADDED, assert_same, filled, first, generate, pair, step

from hf_quant_plugin.kernels import native
from hf_quant_plugin.nn.block import FUSED, block_statuses


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def lora(**settings):
    return peft.LoraConfig(**{"target_modules": "all-linear", "init_lora_weights": False, "r": 5, **settings})


def adapted(both, **settings):
    wrapped = []
    for model in both:
        torch.manual_seed(1)
        wrapped.append(peft.get_peft_model(model, lora(**settings)).eval())
    return wrapped


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"r": 16, "lora_dropout": 0.5, "task_type": "CAUSAL_LM"}),
        ("llama", {"target_modules": ["v_proj", "lm_head"], "use_rslora": True}),
        ("phi3", {"rank_pattern": {"o_proj": 37}}),
        ("qwen3_5_text", {}),
        ("qwen3_moe", {"target_modules": ["q_proj", "up_proj", "down_proj"]}),
    ],
)
def test_an_adapter_runs_fused_and_can_be_unloaded(kind, settings, unfused):
    ours, stock = pair(kind)
    before = generate(ours)
    both = adapted((ours, stock), **settings)
    assert_same(*both)
    assert_same(*both, ids=models.tokens(2, 41, vocabulary=99), count=2)
    assert unfused(ours) == 0
    assert models.distance(generate(both[0]), before) > 1e-3
    assert torch.equal(generate(both[0].unload()), before)


@pytest.mark.slow
@pytest.mark.parametrize("isa", native.instruction_sets())
def test_each_instruction_set_on_sizes_that_leave_remainders(isa, monkeypatch, unfused):
    monkeypatch.setattr(native, "choose_isa", lambda: isa)
    ours, stock = pair(hidden_size=52, intermediate_size=70)
    assert_same(*adapted((ours, stock), r=19), ids=models.tokens(3, 23, vocabulary=99), count=3)
    assert unfused(ours) == 0


@pytest.mark.parametrize("adapter_dtype", [torch.float32, torch.bfloat16])
def test_a_16_bit_model_is_as_close_to_float32_as_stock_is(adapter_dtype, unfused):
    ours, stock = pair(dtype=torch.bfloat16)
    both = adapted((ours, stock))
    if adapter_dtype == torch.bfloat16:
        both = [model.bfloat16() for model in both]
    ids = models.tokens(4, 12, vocabulary=99)
    actual, expected = (model(ids).logits for model in both)
    assert unfused(ours) == 0
    exact = both[1].float()(ids).logits
    assert models.distance(actual, exact) < 1.2 * models.distance(expected, exact)


def test_switching_disabling_and_training_are_seen_between_two_tokens(unfused):
    def logits(model):
        torch.manual_seed(2)
        model.add_adapter("other", lora(target_modules=["q_proj", "down_proj"]))
        cache, found = filled(model.eval(), PADDED), []
        query = first(model.get_base_model()).self_attn.q_proj
        changes = [
            lambda: model.set_adapter("other"),
            lambda: query.scale_layer(3.0),
            lambda: query.lora_B["other"].weight.mul_(-1),
            lambda: model.base_model.set_adapter(["default", "other"]),
            model.base_model.disable_adapter_layers,
            model.base_model.enable_adapter_layers,
        ]
        for change in changes:
            change()
            found.append(step(model, PADDED[:, 3:], cache))
        with model.disable_adapter():
            found.append(generate(model)[-1][:, None])
        return torch.cat(found)

    ours, stock = pair()
    assert models.distance(*map(logits, adapted((ours, stock)))) < 2e-4
    assert unfused(ours) == 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*lora_bias")
@pytest.mark.parametrize("settings", [{"use_dora": True}, {"lora_bias": True}])
def test_another_kind_of_adapter_runs_its_own_code(settings):
    ours, stock = pair()
    assert_same(*adapted((ours, stock), **settings))
    assert set(block_statuses(ours)) == {"its adapter is not a plain LoRA"}


def test_each_row_may_have_its_own_adapter():
    ours, stock = pair()
    assert_same(*adapted((ours, stock), task_type="CAUSAL_LM"), adapter_names=["__base__", "default"])
    assert set(block_statuses(ours)) == {FUSED}
