"""What the engine keeps apart: batches from each other, and a run from its caller."""

import pytest
import torch
import transformers as tf
from support import models
from support.models import token_rows
from support.runs import recipe
from support.scores import compare
from torch import nn

from hf_quant_plugin import quantize
from hf_quant_plugin.make.sequential.lazy_weights import LazyWeights, isolated
from hf_quant_plugin.make.sequential.sequential_pass import PassSettings, SequentialPass

pytestmark = pytest.mark.filterwarnings("ignore::hf_quant_plugin.FallbackWarning")
CPU = torch.device("cpu")


def modes():
    autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), *autocast


@pytest.mark.parametrize("to_end", [False, True])
@pytest.mark.parametrize(
    "mode", [lambda: torch.autocast("cpu", torch.float16), torch.enable_grad, torch.inference_mode]
)
def test_a_paused_batch_keeps_its_modes_to_itself(mode, to_end):
    model, seen = nn.Sequential(nn.Identity(), nn.Identity()), []

    def forward(x):
        seen.append(modes())
        with mode():
            model[0](x)
            seen.append(modes())
        model[1](x)

    with isolated(CPU, 0), LazyWeights(model) as weights:
        outer = modes()
        with mode():
            inner = modes()
        pause_points = list(model) if to_end else [model[0]]
        settings = PassSettings(to_end=to_end)
        with SequentialPass(weights, pause_points, [torch.ones(1)] * 2, forward, settings=settings) as sequential:
            assert [modes() for _ in sequential] == [outer] * len(pause_points)
        assert modes() == outer != inner
    assert seen == ([outer, outer, inner, inner] if to_end else [outer, outer])


def test_a_run_seeds_only_its_own_device_and_restores_it(monkeypatch):
    seeded, before = [], torch.get_rng_state()
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeded.append)
    with isolated(CPU, 7):
        assert torch.equal(torch.rand(4), torch.rand(4, generator=torch.Generator().manual_seed(7)))
    assert not seeded
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("in_backward", "options"),
    [
        (False, {"recipe": "W4A16"}),
        (True, {"recipe": recipe("AutoRoundModifier", iters=1)}),
        (True, {"bits": 12}),
    ],
    ids=["trace", "tuning", "sensitivity"],
)
def test_a_lack_of_memory_is_taken_neither_for_bad_data_nor_for_a_missing_gradient(in_backward, options):
    def allocate_too_much(_):
        torch.empty(1 << 60, dtype=torch.uint8)

    def hook(_, __, output):
        if not in_backward:
            allocate_too_much(output)
        elif output.requires_grad:
            output.register_hook(allocate_too_much)

    model = models.tiny("llama", models.NARROW, num_hidden_layers=1)
    model.model.layers[0].mlp.register_forward_hook(hook)
    with pytest.raises(RuntimeError, match="memory"):
        quantize(model, dataset=token_rows(1), progress=False, **options)


def omni():
    text = {
        **models.NARROW,
        "moe_intermediate_size": 32,
        "num_experts": 2,
        "num_experts_per_tok": 2,
        "num_hidden_layers": 1,
    }
    text["rope_parameters"] = {"rope_type": "default", "mrope_section": [4, 2, 2]}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"patch_size": 4, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    audio = {"num_mel_bins": 8, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32}
    audio |= {"d_model": 32, "output_dim": 32, "downsample_hidden_size": 8}
    thinker = {"text_config": text, "vision_config": vision, "audio_config": audio, "vision_start_token_id": 95}
    torch.manual_seed(0)
    config = tf.Qwen3OmniMoeConfig(enable_audio_output=False, thinker_config=thinker)
    return tf.Qwen3OmniMoeForConditionalGeneration(config).eval()


@pytest.mark.slow
@pytest.mark.parametrize("dataset", [token_rows(), None], ids=["given", "self-generated"])
def test_a_model_without_a_forward_gives_what_its_language_model_does(dataset):
    whole, part = omni(), omni().thinker
    chosen = recipe("RealignModifier", "W8A16", ignore=["re:.*(lm_head|visual|audio_tower).*"])
    for model in (whole, part):
        report = quantize(model, chosen, dataset=dataset, num_samples=4, max_length=12, progress=False)
        assert report.folds
    assert "forward" not in whole.__dict__
    torch.testing.assert_close(whole.thinker.model.state_dict(), part.model.state_dict(), rtol=0, atol=0)
    batches = [{"input_ids": torch.stack(token_rows(seed=1))}]
    scores = compare(whole, omni(), batches)
    assert scores == compare(part, omni().thinker, batches)
    assert scores.kl > 0
    assert scores.perplexity > 1
