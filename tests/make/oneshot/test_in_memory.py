"""Runs on awkward models and data: they finish with a line in the report, or fail and change nothing."""

import copy
import json

import pytest
import torch
from support import models
from transformers import AutoModelForCausalLM

from hf_quant_plugin import (
    CheckpointError,
    DataError,
    FallbackWarning,
    HfQuantConfig,
    HfQuantError,
    UnsupportedError,
    load,
    quantize,
)
from hf_quant_plugin.checkpoint.report import Report
from hf_quant_plugin.nn.linear import PackedLinear

pytestmark = pytest.mark.filterwarnings("ignore::hf_quant_plugin.FallbackWarning")
SOLVERS = ["GPTQModifier", "RealignModifier"]
BATCH = models.inputs("llama", seed=1)


def recipe(method, scheme="W4A16", **settings):
    return {method: {"scheme": scheme, "ignore": ["lm_head"], **settings}}


def same_state(one, other):
    first, second = one.state_dict(), other.state_dict()
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


@pytest.mark.parametrize("name", models.ARCHITECTURES)
@pytest.mark.slow
def test_the_default_on_every_architecture(name, tmp_path):
    model, batch = models.tiny(name), models.inputs(name, seed=5)
    dense = models.logits(model, batch)
    report = quantize(model, dataset=[models.inputs(name, seed) for seed in range(2)], progress=False)
    assert {layer.measured_on for layer in report.layers} == {"output"}
    # Gemma 3 normalizes each branch's output, errors included, to the size of the residual stream.
    assert 0 < models.distance(models.logits(model, batch), dense) < (0.4 if name == "gemma3" else 0.25)
    model.save_pretrained(tmp_path)
    assert torch.equal(models.logits(load(tmp_path), batch), models.logits(model, batch))


@pytest.mark.parametrize("method", SOLVERS)
def test_a_singular_hessian(method):
    model = models.tiny()
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 1] = model.model.embed_tokens.weight[:, 0]
        model.model.layers[0].input_layernorm.weight[:8] = torch.tensor([1, 1, 0, 0, 0, 0, 0, 0])
    dense = models.logits(model, BATCH)
    with pytest.warns(FallbackWarning, match="singular"):
        report = quantize(
            model,
            recipe(method, **({"dampening_frac": 0} if method == "GPTQModifier" else {})),
            dataset=models.tokens(1, 8),
            progress=False,
        )
    assert "too few" in report.notes[-1]
    assert models.distance(models.logits(model, BATCH), dense) < 0.3


@pytest.mark.parametrize(
    ("method", "scheme"),
    [
        ("QuantizationModifier", "W4A16_ASYM"),
        ("QuantizationModifier", "NVFP4"),
        ("AWQModifier", "W4A16"),
        ("AWQModifier", "FP8"),
        ("GPTQModifier", "MXFP4"),
        ("GPTQModifier", "W4A16_ASYM"),
        ("RealignModifier", "W4A16"),
        ("RealignModifier", "NVFP4"),
        ("RealignModifier", "FP8"),
    ],
)
def test_all_zero_groups_and_layers(method, scheme):
    model = models.tiny(num_hidden_layers=1)
    with torch.no_grad():
        model.model.layers[0].self_attn.q_proj.weight[3] = 0
        model.model.layers[0].mlp.up_proj.weight.zero_()
    report = quantize(model, recipe(method, scheme), dataset=models.tokens(), progress=False)
    assert any("All-zero" in line and "up_proj" in line for line in report.fallbacks)
    assert not model.model.layers[0].mlp.up_proj.dequantize().any()
    assert models.logits(model, BATCH).isfinite().all()


@pytest.mark.parametrize("method", ["AWQModifier", *SOLVERS])
def test_float16_overflow(method):
    model = models.tiny().half()
    with torch.no_grad():
        model.model.layers[0].post_attention_layernorm.weight.mul_(5000)
    assert not models.logits(model, BATCH).isfinite().all()
    report = quantize(model, recipe(method), dataset=models.tokens(), progress=False)
    assert any("overflow float16" in line and "layers.0.mlp.down_proj" in line for line in report.fallbacks)
    assert all(tensor.float().isfinite().all() for tensor in model.state_dict().values())
    assert models.logits(model.to(torch.float32), BATCH).isfinite().all()


def test_smoothing_does_not_push_float16_weights_over_the_top():
    model = models.tiny().half()
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 5] = 1e-7
    dense = models.logits(model, BATCH)
    report = quantize(
        model, {"SmoothQuantModifier": {"smoothing_strength": 1.0}}, dataset=models.tokens(), progress=False
    )
    assert any("float16 would overflow" in line for line in report.fallbacks)
    assert models.distance(models.logits(model, BATCH), dense) < 0.01


@pytest.mark.parametrize(("method", "scheme"), [("GPTQModifier", "W4A16"), ("RealignModifier", "NVFP4")])
def test_an_expert_that_gets_no_token(method, scheme):
    model = models.tiny("qwen3_moe", num_experts=8, num_experts_per_tok=1)
    report = quantize(model, recipe(method, scheme), dataset=models.tokens(1, 3), progress=False)
    assert any("no calibration token" in line and ".experts." in line for line in report.fallbacks)
    assert len(report.layers) == 2 * (4 + 8 * 3)
    assert models.logits(model, BATCH).isfinite().all()


@pytest.mark.slow
def test_a_tower_that_text_never_reaches():
    report = quantize(models.tiny("llava"), recipe("GPTQModifier", "NVFP4"), dataset=models.tokens(), progress=False)
    assert any("saw no data" in line and "vision_tower" in line for line in report.fallbacks)
    assert all("language_model" in layer.name for layer in report.layers)
    with pytest.raises(DataError, match=r"reaches no layer of .*vision_tower"):
        quantize(
            models.tiny("llava"), recipe("GPTQModifier", targets=["re:.*vision_tower.*proj"]), dataset=models.tokens()
        )
    assert any(
        "vision_tower" in layer.name for layer in quantize(models.tiny("llava"), recipe("QuantizationModifier")).layers
    )
    mixed = [*models.tokens(), models.inputs("llava")]
    report = quantize(models.tiny("llava"), recipe("GPTQModifier", "NVFP4"), dataset=mixed, progress=False)
    assert {layer.measured_on for layer in report.layers} == {"output"}


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_an_interrupted_run_leaves_the_model_as_it_was(error):
    model = models.tiny("mixtral").bfloat16().train()
    original, calls = copy.deepcopy(model), []

    def interrupt(_, args):
        calls.append(args[0].shape[1])
        if calls.count(48) == 3:  # in the quantization pass, after smoothing
            raise error

    with model.model.layers[1].input_layernorm.register_forward_pre_hook(interrupt), pytest.raises(error):
        quantize(model, dataset=models.tokens(), progress=False, fold=True)
    assert same_state(model, original)
    assert all(
        module.training and not module._forward_pre_hooks and "forward" not in vars(module)
        for module in model.modules()
    )
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("settings", ["W4A16", recipe("TEQModifier", steps=2)], ids=["default", "teq"])
def test_the_callers_modes_change_nothing(settings):
    plain = models.tiny()
    quantize(plain, settings, dataset=models.tokens(), progress=False)
    with torch.inference_mode(), torch.autocast("cpu"):
        model = models.tiny()
        quantize(model, settings, dataset=models.tokens(), progress=False)
    assert same_state(model, plain)


def test_bad_models_and_options_are_named():
    model = models.tiny()
    for options, message in (
        ({"num_samples": 0}, "num_samples"),
        ({"device": "abacus"}, "abacus"),
        ({"group_size": 0}, "group_size"),
    ):
        with pytest.raises(HfQuantError, match=message):
            quantize(model, **options)
    with pytest.raises(DataError, match="cannot write its own"):
        quantize(models.tiny("bert"))
    with pytest.raises(DataError, match="cannot run on a batch of input_ids"):
        quantize(models.tiny("vit"), dataset=models.tokens())
    quantize(model, recipe("QuantizationModifier"), progress=False)
    with pytest.raises(UnsupportedError, match="already quantized"):
        quantize(model)
    model = models.tiny()
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(CheckpointError, match=r"layers\.1\.mlp\.up_proj"):
        quantize(model, dataset=models.tokens())


@pytest.mark.parametrize("name", ["llama", "t5"])
@pytest.mark.slow
def test_self_written_text_follows_the_seed(name):
    built, state = [models.tiny(name, models.NARROW) for _ in range(3)], torch.get_rng_state()
    reports = [
        quantize(m, num_samples=4, max_length=12, seed=s, progress=False) for m, s in zip(built, (0, 0, 1), strict=True)
    ]
    assert (reports[0].data.source, reports[0].data.rows) == ("self-written", 4)
    assert same_state(built[0], built[1])
    assert not same_state(built[0], built[2])
    assert torch.equal(torch.get_rng_state(), state)


def test_the_saved_recipe_reproduces_the_run_while_loading(tmp_path, capsys):
    models.tiny("qwen3_moe").save_pretrained(tmp_path / "dense")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
    report = quantize(model, "w4a16", dataset=models.tokens())
    shown = capsys.readouterr().err
    assert " left" in shown
    assert str(report) in shown
    model.save_pretrained(tmp_path / "packed")
    assert Report.load(tmp_path / "packed") == report.model_copy(update={"copied_files": {}})
    assert str(tmp_path) not in json.dumps(report.model_dump())
    config = HfQuantConfig(recipe=tmp_path / "packed" / "recipe.yaml", dataset=models.tokens())
    assert same_state(AutoModelForCausalLM.from_pretrained(tmp_path / "dense", quantization_config=config), model)


def mlp_error(dense, method, **settings):
    """Of the logits, with gate_proj and up_proj in 3 bits."""
    model, ids = copy.deepcopy(dense), models.tokens(4, 64)
    quantize(model, recipe(method, "W3A16", targets="re:.*(gate|up)_proj", **settings), dataset=ids, progress=False)
    scaled = {m.scheme.has_channel_scale for m in model.modules() if isinstance(m, PackedLinear)}
    assert scaled == {not settings.get("folding", True)}
    return models.distance(*(models.logits(m, {"input_ids": ids}) for m in (model, dense)))


@pytest.mark.parametrize("folding", [True, False])
@pytest.mark.slow
def test_teq_beats_rounding_to_nearest_on_large_channels(folding):
    model = models.tiny(num_hidden_layers=1, hidden_size=256)
    model.model.layers[0].post_attention_layernorm.weight.data[::32] = 30
    model.model.layers[0].mlp.gate_proj.weight.data /= 8  # or the outliers would saturate the gate
    assert mlp_error(model, "TEQModifier", folding=folding, steps=8) < 0.95 * mlp_error(model, "QuantizationModifier")


@pytest.mark.parametrize("folding", [True, False])
@pytest.mark.slow
def test_teq_training_lowers_the_error(folding):
    """Large weights in neurons that nothing reads mislead the initial scales. Only the model's loss shows that."""
    model = models.tiny(num_hidden_layers=1)
    mlp = model.model.layers[0].mlp
    mlp.down_proj.weight.data[:, 64:] = 0
    mlp.gate_proj.weight.data[64:, ::16] *= 30
    mlp.up_proj.weight.data[64:, ::16] *= 30
    model.model.layers[0].post_attention_layernorm.weight.data[::16] = 6
    start = mlp_error(model, "TEQModifier", folding=folding, steps=1, learning_rate=1e-6)
    assert mlp_error(model, "TEQModifier", folding=folding, steps=30, learning_rate=0.1) < 0.7 * start


def test_the_nvfp4_preset_leaves_room_for_larger_inputs():
    model, ids = models.tiny(), models.tokens()
    quantize(model, "NVFP4", dataset=ids, progress=False)
    block = model.model.layers[0]
    peak = block.input_layernorm(model.model.embed_tokens(ids)).abs().max().item()
    assert block.self_attn.q_proj.input_global_scale.item() == pytest.approx(448 * 6 / (2 * peak), rel=1e-3)
