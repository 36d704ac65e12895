"""Adapters on models with folded scales. The reference is always PEFT on the model that the adapter was trained on."""

import json
import shutil
import warnings

import peft
import pytest
import torch
import transformers as tf
from peft.utils import hotswap
from support import models, runs
from support.models import IDS, distance, logits

import hf_quant_plugin as hq
from hf_quant_plugin.checkpoint.folds import FOLDS_FILE, Folds

#: Eight bits leave the folds as the only large difference.
FOLDED = runs.recipe("RealignModifier", "W8A16")
KINDS = {
    "plain": ("llama", {}),
    "dora": ("llama", {"use_dora": True}),
    "biases": ("qwen2", {"bias": "all", "target_modules": ["v_proj", "down_proj"]}),
    "lora_bias": ("qwen2", {"lora_bias": True, "target_modules": ["v_proj"]}),
    "offset_norms": ("gemma3", {"modules_to_save": ["input_layernorm", "up_proj"], "target_modules": ["q_proj"]}),
    "fused": ("phi3", {}),
    "conv1d": ("gpt2", {"modules_to_save": ["c_fc"], "target_modules": ["c_attn"], "fan_in_fan_out": True}),
}


def load(folder, cls=tf.AutoModelForCausalLM):
    return cls.from_pretrained(folder, dtype=torch.float32)


def uneven(kind="llama"):
    model = models.tiny(kind, initializer_range=0.1)
    for name, weight in model.named_parameters():
        if name.endswith(("layernorm.weight", "ln_1.weight", "ln_2.weight", "v_proj.weight", "up_proj.weight")):
            weight.data[::8] *= 5
    return model


def trained(model, config=None, **settings):
    torch.manual_seed(0)
    model = peft.get_peft_model(model, config or peft.LoraConfig(**{"target_modules": "all-linear", **settings}))
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.05 * parameter.requires_grad
    return model.eval()


def quantized(model, recipe=FOLDED, **options):
    hq.quantize(model, recipe, dataset=list(models.tokens(8)), progress=False, **options)
    return model


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A dense model, its adapter and its folded quantization. Tests must not change them."""
    folder = tmp_path_factory.mktemp("adapters")
    uneven().save_pretrained(folder / "dense")
    trained(load(folder / "dense")).save_pretrained(folder / "adapter")
    runs.run(folder / "dense", folder / "packed", FOLDED, dataset=list(models.tokens(8)))
    return folder


def adapted(made):
    return logits(peft.PeftModel.from_pretrained(load(made / "dense"), made / "adapter"))


@pytest.mark.parametrize(("recipe", "noise"), [({"AWQModifier": {}}, 1e-4), (FOLDED, 0.1)], ids=["smoothed", "packed"])
@pytest.mark.parametrize("case", KINDS)
def test_an_adapter_of_the_dense_model_means_the_same(case, recipe, noise, tmp_path):
    kind, settings = KINDS[case]
    uneven(kind).save_pretrained(tmp_path / "dense")
    reference = trained(load(tmp_path / "dense"), **settings)
    reference.save_pretrained(tmp_path / "adapter")
    in_memory = quantized(load(tmp_path / "dense"), recipe)
    in_memory.save_pretrained(tmp_path / "out")
    found = [peft.PeftModel.from_pretrained(m, tmp_path / "adapter") for m in (in_memory, load(tmp_path / "out"))]
    if case not in ("dora", "biases"):  # of which transformers loads only a part
        found.append(load(tmp_path / "out"))
        found[-1].load_adapter(str(tmp_path / "adapter"))
    assert max(distance(logits(model), logits(reference)) for model in found) < noise


def test_a_checkpoint_that_has_lost_its_record_warns(made, tmp_path):
    folder = shutil.copytree(made / "packed", tmp_path / "packed", ignore=shutil.ignore_patterns(FOLDS_FILE))
    with pytest.warns(hq.FallbackWarning, match="wrong results"):
        assert distance(logits(peft.PeftModel.from_pretrained(load(folder), made / "adapter")), adapted(made)) > 0.1


def test_further_adapters_and_hot_swaps_leave_the_first_alone(made):
    model = peft.PeftModel.from_pretrained(load(made / "packed"), made / "adapter")
    first = logits(model)
    model.load_adapter(made / "adapter", "second")
    assert torch.equal(logits(model), first)
    model.set_adapter("second")
    assert torch.equal(logits(model), first)
    hotswap.hotswap_adapter(model, str(made / "adapter"), "second")
    assert torch.equal(logits(model), first)


@pytest.mark.parametrize("in_memory", [False, True])
def test_an_adapter_of_the_packed_model_is_saved_as_it_is_and_stays_right(made, tmp_path, in_memory):
    model = quantized(load(made / "dense")) if in_memory else load(made / "packed")
    model.save_pretrained(tmp_path / "packed")
    model = trained(model)
    model.save_pretrained(tmp_path / "adapter")
    saved = runs.tensors_in(tmp_path / "adapter")
    assert all(torch.equal(saved[name], t) for name, t in peft.get_peft_model_state_dict(model).items())
    again = load(tmp_path / "packed")
    again.load_adapter(str(tmp_path / "adapter"))
    again.save_pretrained(tmp_path / "resaved")
    for folder in ("adapter", "resaved"):
        found = peft.PeftModel.from_pretrained(load(tmp_path / "packed"), tmp_path / folder)
        assert torch.equal(logits(found), logits(model))
    on_dense = peft.PeftModel.from_pretrained(load(made / "dense"), tmp_path / "adapter")
    assert distance(logits(on_dense), logits(model)) < 0.05


def test_an_adapter_without_its_record_goes_by_the_base_that_it_names(made, tmp_path):
    model = trained(load(made / "packed"))
    model.save_pretrained(tmp_path)
    (tmp_path / FOLDS_FILE).unlink()
    with pytest.warns(hq.FallbackWarning, match="not rescaled"):
        assert torch.equal(logits(load(tmp_path)), logits(model))


def test_the_folds_follow_a_model_to_another_class_and_to_dense_weights(made, tmp_path):
    trained(load(made / "dense", tf.AutoModel)).save_pretrained(tmp_path / "inner")
    pair = [
        peft.PeftModel.from_pretrained(load(made / n, tf.AutoModel), tmp_path / "inner") for n in ("packed", "dense")
    ]
    assert distance(*map(logits, pair)) < 0.05
    load(made / "packed").dequantize().save_pretrained(tmp_path / "expanded")
    quantized(load(tmp_path / "expanded")).save_pretrained(tmp_path / "twice")
    for name in ("expanded", "twice"):
        model = peft.PeftModel.from_pretrained(load(tmp_path / name), made / "adapter")
        assert distance(logits(model), adapted(made)) < 0.06


def test_what_cannot_be_rescaled_is_refused(made, tmp_path):
    trained(load(made / "dense"), peft.LoHaConfig(target_modules=["q_proj"])).save_pretrained(tmp_path)
    with pytest.raises(hq.UnsupportedError, match=r"LOHA.*--no-fold"):
        peft.PeftModel.from_pretrained(load(made / "packed"), tmp_path)
    rotated = quantized(load(made / "dense"), {"SpinQuantModifier": {"rotations": ["R1"]}})
    with pytest.raises(hq.UnsupportedError, match="rotated"):
        peft.PeftModel.from_pretrained(rotated, made / "adapter")


def test_an_adapter_of_fused_experts_is_never_dropped(tmp_path):
    uneven("qwen3_moe").save_pretrained(tmp_path / "dense")
    reference = trained(load(tmp_path / "dense"), target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    reference.save_pretrained(tmp_path / "adapter")
    for fold in (True, False):
        with pytest.raises(hq.UnsupportedError, match="quantize ADAPTER"):
            peft.PeftModel.from_pretrained(quantized(load(tmp_path / "dense"), fold=fold), tmp_path / "adapter")


@pytest.mark.parametrize("damage", [b"", b"\x10" * 64, "short", "negative"])
def test_a_damaged_record_stops_an_adapter_but_not_the_model(made, tmp_path, damage):
    folder = shutil.copytree(made / "packed", tmp_path / "packed")
    if isinstance(damage, str):
        first = Folds.load(folder / FOLDS_FILE).scales[0]
        rows = first.rows[:5] if damage == "short" else -first.rows
        damage = Folds((type(first)(first.smooth_layers, 0.0, first.balance_layers, rows, rows),)).to_bytes()
    (folder / FOLDS_FILE).write_bytes(damage)
    model = load(folder)
    with pytest.raises(hq.CheckpointError, match=FOLDS_FILE):
        peft.PeftModel.from_pretrained(model, made / "adapter")


@pytest.mark.parametrize(
    ("recipe", "options", "folds"),
    [
        ("W4A16", {}, False),
        ("FP8_DYNAMIC", {}, False),
        ("W3A16", {}, True),
        ("W8A8", {}, True),
        ("W8A8", {"fold": False}, False),
        ("W4A16", {"fold": True}, True),
        (None, {"bits": 8}, True),
        (None, {"bits": 8, "fold": False}, False),
    ],
)
def test_scales_are_folded_where_that_pays_and_the_card_says_so(made, tmp_path, recipe, options, folds):
    model, dense = quantized(load(made / "dense"), recipe, **options), load(made / "dense")
    model.save_pretrained(tmp_path)
    norms = [m.model.layers[0].input_layernorm.weight for m in (model, dense)]
    assert torch.equal(*norms) != folds == (tmp_path / FOLDS_FILE).exists()
    assert ("applies unchanged", "this one in vLLM and other readers; hf-quant-plugin rescales it")[folds] in (
        tmp_path / "README.md"
    ).read_text()


@pytest.mark.parametrize("arguments", [{"recipe": runs.smoothed()}, {"recipe": "W4A16", "method": "awq"}])
def test_a_method_that_is_nothing_but_folding_contradicts_no_fold(made, arguments):
    with pytest.raises(hq.RecipeError, match="--no-fold"):
        quantized(load(made / "dense"), **arguments, fold=False)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("dequantize", [False, True])
def test_the_usual_qlora_script(tmp_path, kind, dequantize):
    models.tiny(kind, dtype=torch.bfloat16).save_pretrained(tmp_path / "dense")
    quantized(hq.load(tmp_path / "dense"), embedding_bits=8).save_pretrained(tmp_path / "packed")
    model = peft.prepare_model_for_kbit_training(hq.load(tmp_path / "packed"))
    assert model.is_gradient_checkpointing
    saved = ["lm_head", "embed_tokens"]
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "o_proj"], modules_to_save=saved)
    model, rows = peft.get_peft_model(model, config), [{"input_ids": row, "labels": row} for row in IDS]
    head, before = model.lm_head.weight.detach().clone(), model(IDS, labels=IDS).loss.item()
    settings = {"max_steps": 6, "learning_rate": 5e-3, "report_to": [], "use_cpu": True, "save_steps": 6}
    tf.Trainer(model, tf.TrainingArguments(tmp_path / "run", **settings), train_dataset=rows).train()
    expected = logits(model.eval())
    assert model(IDS, labels=IDS).loss < before - 0.5 and not torch.equal(model.lm_head.weight, head)
    resumed = peft.PeftModel.from_pretrained(load(tmp_path / "packed"), tmp_path / "run/checkpoint-6")
    assert distance(logits(resumed), expected) < 1e-3

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if dequantize:
            model.dequantize()
        merged = model.merge_and_unload()
    assert any("dequantized" in str(warning.message) for warning in caught) != dequantize
    assert {parameter.dtype for parameter in merged.parameters()} == {torch.float32}
    merged.save_pretrained(tmp_path / "merged")
    assert "quantization_config" not in json.loads((tmp_path / "merged/config.json").read_text())
    assert distance(logits(load(tmp_path / "merged")), expected) < 1e-3
