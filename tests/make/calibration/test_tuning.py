"""The pass for block scope, with AutoRound and QAD."""

import copy

import pytest
import torch
import transformers as tf
from support import models
from support.runs import assert_same_checkpoint, on_ranks, run

from hf_quant_plugin import FallbackWarning, RecipeError, load, quantize
from hf_quant_plugin.make.algorithms.autoround import AutoRound
from hf_quant_plugin.make.calibration.engine.resume import DiskResumeState, ResumeState
from hf_quant_plugin.make.recipes.load_recipe import load_recipe
from hf_quant_plugin.make.sequential import spill
from hf_quant_plugin.make.sequential.replay import float_tensors, on_exit

pytestmark = pytest.mark.filterwarnings("ignore::hf_quant_plugin.FallbackWarning")

INT4 = {"num_bits": 4, "group_size": 16}
IDS = models.tokens(4, 24)
QAD = {"QADModifier": {"lr": 1e-4, "num_epochs": 3}}


def group(weights=INT4, inputs=None):
    return {"config_groups": {"group_0": {"targets": "Linear", "weights": weights, "input_activations": inputs}}}


def autoround(scheme=None, **more):
    return {"AutoRoundModifier": {"iters": 8, "batch_size": 2, "ignore": "lm_head", **(scheme or group()), **more}}


def qad(quantizer="QuantizationModifier", scheme=None, **more):
    return {quantizer: {"ignore": "lm_head", **(scheme or group()), **more}, **QAD}


def one_block(name="llama", **changes):
    return models.tiny(name, num_hidden_layers=1, **changes)


@pytest.fixture
def losses(monkeypatch):
    """The loss before and after of each block that tuning improved, as a run records them for its report."""
    found, put = {}, ResumeState.put

    def recorded(state, key, entry):
        if key.startswith("tuning") and entry.info["losses"]:
            found[key.partition(".")[2]] = entry.info["losses"]
        put(state, key, entry)

    monkeypatch.setattr(ResumeState, "put", recorded)
    return found


def block_outputs(model, names, batch):
    outputs, name_of = {}, {model.get_submodule(name): name for name in names}

    def keep(block, _, output):
        outputs.setdefault(name_of[block], next(float_tensors(output)).clone())

    with on_exit(name_of, keep):
        models.logits(model, batch)
    return outputs


def check_against_the_packed_model(model, recipe, losses, batch=None, blocks=2):
    """The loss that tuning ended with is the one between the blocks of the finished model and the dense one."""
    batch, dense = batch or {"input_ids": IDS}, copy.deepcopy(model)
    rows = [dict(zip(batch, row, strict=True)) for row in zip(*(t[:4].split(1) for t in batch.values()), strict=True)]
    report = quantize(model, recipe, dataset=rows, progress=False)
    assert len(losses) == blocks, report.fallbacks
    batch = {key: tensor[:4] for key, tensor in batch.items()}
    actual, expected = (block_outputs(each, losses, batch) for each in (model, dense))
    for name, (before, after) in losses.items():
        assert after < before
        assert (actual[name] - expected[name]).square().mean().item() == pytest.approx(after, rel=0.02), name
    return report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes", "blocks"),
    [
        ("gpt2", {}, 2),
        ("mixtral", {"num_local_experts": 3}, 2),
        ("t5", {"num_layers": 1}, 2),
        ("llava", {}, 4),
        ("vit", {}, 2),
    ],
)
def test_architectures(name, changes, blocks, losses):
    check_against_the_packed_model(models.tiny(name, **changes), autoround(), losses, models.inputs(name), blocks)


@pytest.mark.slow
def test_blocks_that_share_keys_through_their_arguments(losses):
    torch.manual_seed(0)
    sizes = models.WIDE | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 16}
    sizes |= {"vocab_size_per_layer_input": models.VOCAB_SIZE, "hidden_size_per_layer_input": 16}
    config = tf.Gemma4TextConfig(**sizes, layer_types=["sliding_attention", "full_attention"] * 2)
    report = check_against_the_packed_model(tf.Gemma4ForCausalLM(config).eval(), autoround(), losses, blocks=4)
    assert any("not called within a block: model.per_layer_model_projection" in line for line in report.fallbacks)


@pytest.mark.slow
def test_a_block_that_overwrites_its_input(losses):
    model = models.tiny()
    for block in model.model.layers:
        block.__class__ = type("Doubling", (type(block),), {"forward": doubling(type(block).forward)})
    check_against_the_packed_model(model, autoround(), losses)


def doubling(forward):
    return lambda self, x, *args, **kwargs: forward(self, x.mul_(2), *args, **kwargs)


SCHEMES = {
    **{name: {"scheme": name} for name in ("W8A8", "FP8", "NVFP4", "MXFP4", "W4A16_ASYM")},
    "static_asymmetric": group({"num_bits": 3, "strategy": "channel"}, {"num_bits": 8, "symmetric": False}),
    "g_idx": group({**INT4, "actorder": "group"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("scheme", SCHEMES)
def test_schemes(scheme, losses):
    model = models.tiny(num_hidden_layers=1)
    check_against_the_packed_model(model, autoround(SCHEMES[scheme], batch_size=4), losses, blocks=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe",
    [qad(), qad(scheme=group(INT4, {"num_bits": 8})), qad("TEQModifier", steps=2, folding=False)],
    ids=["nearest", "static_inputs", "unfolded"],
)
def test_qad(recipe, losses):
    """In the first block, the dense block on the same input is the dense model's."""
    check_against_the_packed_model(models.tiny(num_hidden_layers=1), recipe, losses, blocks=1)


@pytest.mark.slow
@pytest.mark.parametrize(("quantizer", "name"), [("GPTQModifier", "llama"), ("RealignModifier", "mixtral")])
def test_qad_that_moves_no_code_leaves_what_the_quantizer_made(quantizer, name):
    """The quantizer then ran on replays of the block."""
    recipe = {quantizer: {"ignore": "lm_head", **group()}}
    alone, followed = (models.tiny(name, num_hidden_layers=2 if name == "llama" else 1) for _ in range(2))
    rows = [IDS[0], IDS[1, :-1]]  # unequal, so that both runs have the same batches
    quantize(alone, recipe, dataset=rows, progress=False)
    still = {"QADModifier": {"lr": 1e-12, "reobserve_weights": False}}
    report = quantize(followed, recipe | still, dataset=rows, progress=False)
    assert any("did not lower" in line for line in report.fallbacks)
    torch.testing.assert_close(followed.state_dict(), alone.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_autoround_beats_its_start_on_other_tokens():
    def error(iters):
        model, ids = models.tiny(vocab_size=32), models.tokens(16, 32, seed=1, vocabulary=32)
        dense = models.logits(model, ids)
        quantize(model, autoround(iters=iters), dataset=models.tokens(8, 32, vocabulary=32), progress=False)
        return models.distance(models.logits(model, ids), dense)

    assert error(30) < 0.8 * error(0)


def test_a_worse_result_is_dropped(monkeypatch):
    def ruin(self, block):
        return [type(start)(start.args, -start.codes.clamp(min=-7), start.scale) for start in block.start]

    monkeypatch.setattr(AutoRound, "tune", ruin)
    tuned, start = one_block(), one_block()
    with pytest.warns(FallbackWarning, match="did not lower"):
        quantize(tuned, autoround(disable_opt_rtn=True), dataset=IDS, progress=False)
    quantize(start, {"QuantizationModifier": {"ignore": "lm_head", **group()}}, progress=False)
    assert torch.equal(models.logits(tuned), models.logits(start))


def fallbacks(model, recipe, dataset=IDS):
    return " ".join(quantize(model, recipe, dataset=dataset, progress=False).fallbacks)


@pytest.mark.slow
def test_a_layer_outside_the_blocks_is_reported_as_not_tuned():
    assert "not called within a block: lm_head" in fallbacks(one_block(), autoround(ignore=[], iters=1))


@pytest.mark.slow
def test_an_idle_expert_is_reported_as_not_tuned():
    text = fallbacks(one_block("mixtral", num_local_experts=8), autoround(), IDS[:1, :3])
    assert "did not tune these layers, since no calibration token reached them: model.layers.0.mlp.experts" in text


def test_qad_reports_that_one_row_is_too_few():
    assert "too few rows" in fallbacks(one_block(), qad(), IDS[:1])


@pytest.mark.slow
def test_only_the_block_without_a_gradient_is_reported_as_not_tuned():
    model = models.tiny()
    model.model.layers[0].mlp.act_fn.forward = lambda x: x.sigmoid().mul_(x)  # overwrites what backward needs
    text = fallbacks(model, autoround())
    assert "no gradient passes through their block" in text
    assert "layers.1" not in text


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe", [autoround(iters=4, kv_cache_scheme={"num_bits": 8}), qad("GPTQModifier")], ids=["ar", "qad"]
)
def test_resuming_and_offloading_change_nothing(recipe, source, tmp_path, monkeypatch):
    whole = run(source, tmp_path / "whole", recipe)
    commit = DiskResumeState.commit

    def commit_and_stop(state):
        commit(state)
        if state.commits == 2:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(DiskResumeState, "commit", commit_and_stop)
        run(source, tmp_path / "resumed", recipe)
    monkeypatch.setattr(spill, "_SMALLEST", 64)
    monkeypatch.setattr(spill, "_must_return", lambda device: True)
    resumed = run(source, tmp_path / "resumed", recipe, memory_budget=1)
    assert_same_checkpoint(tmp_path / "resumed", tmp_path / "whole")
    assert resumed.fallbacks == whole.fallbacks
    assert [note for note in resumed.notes if "loss" in note] == [note for note in whole.notes if "loss" in note]


@pytest.mark.slow
def test_the_seed_decides_the_order_of_rows():
    first, second = one_block(), one_block()
    quantize(first, autoround(), dataset=IDS, seed=0, progress=False)
    quantize(second, autoround(), dataset=IDS, seed=1, progress=False)
    assert not torch.equal(models.logits(first), models.logits(second))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [autoround(batch_size=3), qad()], ids=["autoround", "qad"])
def test_two_ranks_tune_as_well_as_one(recipe, tmp_path):
    source = models.saved(tmp_path / "dense", "mixtral", num_local_experts=2)
    rows = models.token_rows(3)
    run(source, tmp_path / "one", recipe, dataset=rows)
    report, other = on_ranks(2, lambda _: run(source, tmp_path / "two", recipe, dataset=rows))
    assert other is None
    assert any("loss of 2 of 2 blocks" in note for note in report.notes)
    dense, one, two = (
        models.logits(load(tmp_path / name, dtype=torch.float32), torch.stack(rows)) for name in ("dense", "one", "two")
    )
    assert models.distance(two, dense) == pytest.approx(models.distance(one, dense), rel=0.15)


@pytest.mark.slow
def test_recipe_keys():
    keys = {"lr": 0.01, "enable_torch_compile": True, "device_ids": "0,1", "disable_opt_rtn": True, "iters": 1}
    later = {"reobserve_weights": False, "weight_decay": 0.1, "gradient_accumulation_steps": 2, "max_grad_norm": 2}
    later |= {"seed": 1, "offload_device": "cpu", "validation_fraction": 0.5}
    recipe = load_recipe(autoround(**keys) | {"QADModifier": later})
    assert load_recipe(recipe.to_yaml()) == recipe
    notes = " ".join(quantize(one_block(), recipe, dataset=IDS, progress=False).notes)
    assert "enable_torch_compile has no effect" in notes
    assert "device_ids has no effect" in notes
    with pytest.raises(RecipeError, match="after a modifier with a scheme"):
        load_recipe(QAD | autoround())
