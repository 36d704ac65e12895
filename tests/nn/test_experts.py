import copy
import gc
import weakref

import pytest
import torch
from support import models
from support.models import IDS, distance

from hf_quant_plugin.nn.experts import SplitExperts, fuse_experts, split_experts


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "llama4"])
def test_splitting_and_fusing_keep_the_model(name):
    model = models.tiny(name, models.NARROW)
    state, expected = copy.deepcopy(model.state_dict()), [models.logits(model, ids) for ids in (IDS, IDS[:1, :1])]
    split_experts(model)
    model = copy.deepcopy(model)
    assert sum(isinstance(module, SplitExperts) for module in model.modules()) == 2
    assert all(
        distance(models.logits(model, ids), logits) < 1e-6
        for ids, logits in zip((IDS, IDS[:1, :1]), expected, strict=True)
    )
    fuse_experts(model)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "attribute", "value"),
    [
        ("mixtral", "act_fn", torch.nn.Tanh()),
        ("llama4", "act_fn", torch.nn.Tanh()),
        ("gpt_oss", "limit", 0.01),
    ],
)
def test_split_experts_follow_a_changed_attribute(name, attribute, value):
    fused, split = (models.tiny(name, models.NARROW, initializer_range=0.2) for _ in range(2))
    split_experts(split)
    for model in (fused, split):
        for path, module in model.named_modules():
            if path.endswith(".experts"):
                setattr(module, attribute, value)
    assert distance(models.logits(split), models.logits(fused)) < 1e-6


@pytest.fixture
def experts():
    return SplitExperts(models.tiny("mixtral", models.NARROW).model.layers[0].mlp.experts)


def test_experts_are_called_in_order_with_their_own_tokens(experts):
    calls = []
    for index in range(len(experts)):
        experts[index].register_forward_pre_hook(lambda _, args, index=index: calls.append((index, len(args[0]))))
    experts(torch.randn(3, 32), torch.tensor([[3, 0], [1, 3], [3, 4]]), torch.ones(3, 2))
    assert calls == [(0, 1), (1, 1), (3, 3)]


def test_dropped_experts_are_freed_without_the_garbage_collector():
    experts = SplitExperts(models.tiny("gpt_oss", models.NARROW).model.layers[0].mlp.experts)
    weight = weakref.ref(experts[0].up_proj.weight)
    gc.disable()
    try:
        del experts
        assert weight() is None
    finally:
        gc.enable()
