"""Block by block, the scores must be those of two whole models and the formulas."""

import math

import pytest
import torch
from support import models
from support.models import saved, token_rows
from support.runs import recipe, rewrite, run
from support.scores import compare
from torch.nn.functional import cross_entropy, kl_div

from hf_quant_plugin import CheckpointError, DataError, UnsupportedError, load
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.checkpoint.tasks import Task
from hf_quant_plugin.loading import streaming
from hf_quant_plugin.make.evaluation import scores
from hf_quant_plugin.nn.linear import PackedLinear

pytestmark = pytest.mark.filterwarnings("ignore::hf_quant_plugin.FallbackWarning")
BATCHES = [{"input_ids": torch.stack(token_rows(count, length, seed=5))} for count, length in ((2, 20), (1, 7), (1, 1))]


def open_streamed(folder):
    return streaming.open_streamed(CheckpointSource.of(folder))


@torch.no_grad()
def expected_scores(model, base):
    own, wanted = (
        torch.cat([side(**batch).logits[:, :-1].flatten(0, 1) for batch in BATCHES]).log_softmax(-1)
        for side in (model, base)
    )
    labels = torch.cat([batch["input_ids"][:, 1:].flatten() for batch in BATCHES])
    return {
        "kl": kl_div(own, wanted, reduction="batchmean", log_target=True).item(),
        "perplexity": cross_entropy(own, labels).exp().item(),
        "base_perplexity": cross_entropy(wanted, labels).exp().item(),
        "top1": (own.argmax(-1) == wanted.argmax(-1)).float().mean().item(),
        "tokens": 44,
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "chosen"),
    [
        ("llama", recipe(scheme="FP8", ignore=[], kv_cache_scheme={"num_bits": 8, "type": "float"})),
        ("gpt_oss", recipe(scheme="NVFP4A16")),
        ("gpt2", recipe(scheme="W8A8")),
    ],
    ids=["packed tied head and cache", "experts with biases", "Conv1D"],
)
def test_scores_equal_the_formulas(tmp_path, monkeypatch, kind, chosen):
    monkeypatch.setattr(scores, "_CHUNK", 1000)
    changes = {"num_local_experts": 2} if kind == "gpt_oss" else {}
    source, output = saved(tmp_path / "source", kind, **changes), tmp_path / "out"
    run(source, output, chosen)
    expected = expected_scores(load(output, dtype=torch.float32), load(source, dtype=torch.float32))
    assert expected["kl"] > 0
    for opener in (open_streamed, load):
        model, base = opener(output), opener(source)
        for _ in range(2):
            found = vars(compare(model, base, BATCHES))
            assert {name: found[name] for name in expected} == pytest.approx(expected, rel=2e-3)
    alone = compare(open_streamed(output), None, BATCHES)
    assert (alone.kl, alone.top1) == (None, None)
    assert alone.perplexity == pytest.approx(expected["perplexity"])


@pytest.mark.slow
def test_packed_layers_hold_one_block_at_a_time(uninterrupted):
    streamed, held = open_streamed(uninterrupted), set()
    layers = [module for module in streamed.model.modules() if isinstance(module, PackedLinear)]
    for layer in layers:
        layer.register_forward_hook(lambda *_: held.add(sum(bool(one.stored_tensors()) for one in layers)))
    compare(streamed, None, BATCHES)
    assert (len(layers), held) == (21, {7})


def test_a_model_agrees_with_itself_and_padding_is_not_scored():
    model, ids = models.tiny("llama", models.NARROW, dtype=torch.bfloat16), BATCHES[1]["input_ids"]
    plain = compare(model, model, [{"input_ids": ids}])
    assert (plain.kl, plain.top1, plain.tokens) == (0, 1, 6)
    padded = {"input_ids": torch.nn.functional.pad(ids, (0, 3)), "attention_mask": torch.tensor([[1] * 7 + [0] * 3])}
    assert vars(compare(model, model, [padded])) == pytest.approx(vars(plain))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "t5", "vit"])
def test_other_models_get_no_perplexity(name):
    model, base, batch = models.tiny(name), models.tiny(name), models.inputs(name)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.05)
        own, wanted = (side(**batch).logits.flatten(0, -2).log_softmax(-1) for side in (model, base))
    scores = compare(model, base, [batch])
    assert scores.perplexity is None
    assert scores.tokens == len(own)
    assert scores.kl == pytest.approx(kl_div(own, wanted, reduction="batchmean", log_target=True).item(), rel=0.02)


@pytest.mark.slow
def test_a_model_that_is_not_finite_scores_nan(source, tmp_path):
    rewrite(saved(tmp_path), lambda tensors: tensors["model.norm.weight"].fill_(torch.inf) is None)
    scores = compare(open_streamed(tmp_path), open_streamed(source), BATCHES)
    assert math.isnan(scores.kl)
    assert math.isnan(scores.perplexity)
    assert math.isfinite(scores.base_perplexity)


def test_refusals():
    with pytest.raises(UnsupportedError, match="neither logits"):
        compare(models.tiny("llama", models.NARROW).model, None, BATCHES, task=Task("tokens"))
    with pytest.raises(CheckpointError, match="right base model"):
        compare(
            models.tiny("llama", models.NARROW, dtype=torch.bfloat16),
            models.tiny("llama", models.NARROW, dtype=torch.bfloat16, vocab_size=128),
            BATCHES,
        )
    for batches in ([], BATCHES[2:]):
        with pytest.raises(DataError):
            compare(models.tiny("llama", models.NARROW, dtype=torch.bfloat16), None, batches)


def test_autocast_does_not_reach_the_scores():
    model, base = (
        models.tiny("llama", models.NARROW, dtype=torch.bfloat16, seed=1),
        models.tiny("llama", models.NARROW, dtype=torch.bfloat16),
    )
    with torch.autocast("cpu", torch.bfloat16):
        inside = compare(model, base, BATCHES)
    assert inside == compare(model, base, BATCHES)
