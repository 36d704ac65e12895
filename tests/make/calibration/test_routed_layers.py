"""Layers that see only some of a batch's tokens."""

import cProfile

import pytest
import torch
import transformers as tf
from support import models
from support.models import distance
from support.runs import recipe

from hf_quant_plugin import quantize

pytestmark = pytest.mark.filterwarnings("ignore::hf_quant_plugin.FallbackWarning")
STATIC_INPUTS = recipe(scheme="FP8")


def mixture(experts):
    return models.tiny("qwen3_moe", models.NARROW, num_hidden_layers=1, num_experts=experts)


def test_an_idle_expert_takes_the_largest_input_scale_of_those_that_got_tokens():
    model, ids = mixture(12), models.token_rows(1, 2)[0]
    quantize(model, STATIC_INPUTS, dataset=[ids], progress=False)
    chosen = set()
    experts = model.model.layers[0].mlp.experts
    with experts.register_forward_pre_hook(lambda _, args: chosen.update(args[1].flatten().tolist())):
        models.logits(model, ids[None])
    for projection in ("up_proj", "down_proj"):
        scales = {index: getattr(experts[index], projection).input_scale.item() for index in range(12)}
        assert {scales[index] for index in scales.keys() - chosen} == {max(scales[index] for index in chosen)}


@pytest.mark.slow
def test_the_work_for_idle_experts_grows_linearly_with_their_number():
    def calls(experts):
        model = mixture(experts)
        with cProfile.Profile() as profile:
            quantize(model, STATIC_INPUTS, dataset=models.token_rows(1, 1), progress=False)
        return sum(entry.callcount for entry in profile.getstats())

    calls(2)  # the first run imports modules and fills caches
    few, more, most = calls(4), calls(24), calls(44)
    assert most - more < 1.03 * (more - few)


def test_an_expert_that_takes_every_token_of_the_trace_calibrates_on_fewer():
    """In the trace, its output is all that the block adds to the residual stream. A whole row is past its capacity."""
    sizes = {"vocab_size": 96, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_heads": 2, "decoder_start_token_id": 0}
    depths = {"num_layers": 1, "num_decoder_layers": 1, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
    torch.manual_seed(0)
    config = tf.SwitchTransformersConfig(**sizes, **depths, num_experts=1, expert_capacity=40)
    model, rows = tf.SwitchTransformersForConditionalGeneration(config).eval(), models.token_rows(4, 48)
    expected = models.logits(model, torch.stack(rows))
    quantize(model, "W4A16", dataset=[{"input_ids": row, "decoder_input_ids": row} for row in rows], progress=False)
    assert distance(models.logits(model, torch.stack(rows)), expected) < 0.5
