"""Adapters on models with folded scales. The reference is always PEFT on the model that the adapter was trained on."""

import copy
import json
import os
import shutil
import subprocess
import sys
import warnings
from dataclasses import replace
from functools import cache, partial

import peft
import pytest
import torch
import transformers as tf
from huggingface_hub import constants
from peft.utils import hotswap
from safetensors.torch import load_file, save
from support import models, runs
from support.models import IDS, distance, logits

import hf_quant_plugin as hq
from hf_quant_plugin.checkpoint.fold_record import FOLDS_FILE, Folds

#: Eight bits leave the folds as the only large difference.
FOLDED = runs.recipe("RealignModifier", "W8A16")
SMOOTHED = {"SmoothQuantModifier": {}}
#: For each form of a folded model, its recipe and the distance that rounding may cause.
FORMS = {"smoothed": (SMOOTHED, 1e-4), "packed": (FOLDED, 0.1)}
KINDS = {
    "plain": ("llama", {}),
    "dora": ("llama", {"use_dora": True}),
    "rs_dora": ("llama", {"use_dora": True, "use_rslora": True, "alpha_pattern": {"v_proj": 20}}),
    "biases": ("qwen2", {"bias": "all", "target_modules": ["v_proj", "down_proj"]}),
    "lora_bias": ("qwen2", {"lora_bias": True, "target_modules": ["v_proj"]}),
    "offset_norms": ("gemma3", {"modules_to_save": ["input_layernorm", "up_proj"], "target_modules": ["q_proj"]}),
    "fused": ("phi3", {}),
    "conv1d": ("gpt2", {"modules_to_save": ["c_fc"], "target_modules": ["c_attn"], "fan_in_fan_out": True}),
}


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    """The tests train adapters with one seed, so the notes of one test would match the tensors of another."""
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))


def load(folder, cls=tf.AutoModelForCausalLM):
    return cls.from_pretrained(folder, dtype=torch.float32)


def uneven(kind="llama"):
    model = models.tiny(kind, depth=1, initializer_range=0.1)
    for name, weight in model.named_parameters():
        if name.endswith(("layernorm.weight", "ln_1.weight", "ln_2.weight", "v_proj.weight", "up_proj.weight")):
            weight.data[::8] *= 5
    return model


def trained(model, config=None, seed=0, **settings):
    torch.manual_seed(seed)
    model = peft.get_peft_model(model, config or peft.LoraConfig(**{"target_modules": "all-linear", **settings}))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.05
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


@cache
def adapted(made):
    return logits(peft.PeftModel.from_pretrained(load(made / "dense"), made / "adapter"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "form"),
    [
        *((case, "smoothed") for case in KINDS),
        # These are the cases whose rescaling reads or replaces the layer, which may be packed.
        *((case, "packed") for case in ("dora", "biases", "offset_norms", "conv1d")),
    ],
)
def test_an_adapter_of_the_dense_model_means_the_same(case, form, tmp_path):
    kind, settings = KINDS[case]
    recipe, noise = FORMS[form]
    uneven(kind).save_pretrained(tmp_path / "dense")
    reference = trained(load(tmp_path / "dense"), **settings)
    reference.save_pretrained(tmp_path / "adapter")
    in_memory = quantized(load(tmp_path / "dense"), recipe)
    in_memory.save_pretrained(tmp_path / "out")
    found = [peft.PeftModel.from_pretrained(m, tmp_path / "adapter") for m in (in_memory, load(tmp_path / "out"))]
    if case not in ("dora", "rs_dora", "biases"):  # of which transformers loads only a part
        found.append(load(tmp_path / "out"))
        found[-1].load_adapter(str(tmp_path / "adapter"))
    assert max(distance(logits(model), logits(reference)) for model in found) < noise


def test_a_checkpoint_that_has_lost_its_record_warns(made, tmp_path):
    folder = shutil.copytree(made / "packed", tmp_path / "packed", ignore=shutil.ignore_patterns(FOLDS_FILE))
    with pytest.warns(hq.FallbackWarning, match="wrong results"):
        assert distance(logits(peft.PeftModel.from_pretrained(load(folder), made / "adapter")), adapted(made)) > 0.1


def test_an_adapter_that_is_loaded_again_or_hot_swapped_is_rescaled_once(made):
    model = peft.PeftModel.from_pretrained(load(made / "packed"), made / "adapter")
    first = logits(model)
    model.load_adapter(made / "adapter", "second")
    assert torch.equal(logits(model), first)
    model.set_adapter("second")
    assert torch.equal(logits(model), first)
    hotswap.hotswap_adapter(model, str(made / "adapter"), "second")
    assert torch.equal(logits(model), first)


def blank(folder, made):
    """A model with a new adapter of the same shape as that of `made`."""
    return peft.get_peft_model(load(folder), peft.PeftConfig.from_pretrained(made / "adapter")).eval()


@pytest.mark.parametrize("form", FORMS)
def test_two_different_adapters_on_one_model_each_keep_their_meaning(tmp_path, form):
    recipe, noise = FORMS[form]
    uneven("qwen2").save_pretrained(tmp_path / "dense")
    for seed, target in enumerate(("q_proj", "v_proj")):
        trained(load(tmp_path / "dense"), seed=seed, target_modules=[target]).save_pretrained(tmp_path / target)
    model = peft.PeftModel.from_pretrained(quantized(load(tmp_path / "dense"), recipe), tmp_path / "q_proj")
    first = logits(model)
    model.load_adapter(tmp_path / "v_proj", "second")
    assert torch.equal(logits(model), first)
    model.set_adapter("second")
    expected = peft.PeftModel.from_pretrained(load(tmp_path / "dense"), tmp_path / "v_proj")
    assert distance(logits(model), logits(expected)) < noise


def test_transformers_hot_swaps_an_adapter_rescaled(made):
    model = load(made / "packed")
    model.add_adapter(peft.PeftConfig.from_pretrained(made / "adapter"))
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights="gaussian"), "other")
    model.load_adapter(str(made / "adapter"), "default", hotswap=True)
    model.set_adapter("default")
    assert distance(logits(model), adapted(made)) < 0.05


def test_a_state_dict_of_the_dense_model_is_rescaled_and_left_unchanged(made):
    tensors, model = peft.load_peft_weights(str(made / "adapter")), blank(made / "packed", made)
    peft.set_peft_model_state_dict(model, tensors)
    assert distance(logits(model), adapted(made)) < 0.05
    torch.testing.assert_close(tensors, runs.tensors_in(made / "adapter"), rtol=0, atol=0)


def test_tensors_of_unknown_origin_count_as_the_dense_models(made):
    tensors = {name: tensor * 0.9 for name, tensor in runs.tensors_in(made / "adapter").items()}
    dense, packed, stock = blank(made / "dense", made), blank(made / "packed", made), load(made / "packed")
    peft.set_peft_model_state_dict(dense, tensors)
    with pytest.warns(hq.FallbackWarning, match="taken to be of the dense model"):
        peft.set_peft_model_state_dict(packed, tensors)
    assert distance(logits(packed), logits(dense)) < 0.05
    with pytest.warns(hq.FallbackWarning, match="taken to be of the dense model"):
        stock.load_adapter(peft_config=peft.PeftConfig.from_pretrained(made / "adapter"), adapter_state_dict=tensors)
    assert distance(logits(stock), logits(dense)) < 0.05


def through_torch_save(tensors, folder):
    torch.save(tensors, folder / "state.pt")
    return torch.load(folder / "state.pt", weights_only=True)


@pytest.mark.parametrize(
    "carry",
    [lambda tensors, _: tensors, lambda tensors, _: {k: t.clone() for k, t in tensors.items()}, through_torch_save],
    ids=["as it is", "cloned", "torch.save"],
)
def test_a_round_trip_of_the_state_dict_does_not_rescale_twice(made, tmp_path, carry):
    model = peft.PeftModel.from_pretrained(load(made / "packed"), made / "adapter")
    expected, tensors = logits(model), carry(peft.get_peft_model_state_dict(model), tmp_path)
    for target in (model, blank(made / "packed", made)):
        peft.set_peft_model_state_dict(target, tensors)
        assert torch.equal(logits(target), expected)
    dense = blank(made / "dense", made)
    peft.set_peft_model_state_dict(dense, tensors)
    assert distance(logits(dense), adapted(made)) < 1e-4


def test_tensors_that_may_be_the_folded_models_own_are_refused(made):
    model = trained(load(made / "packed"))
    averaged = {name: tensor * 0.7 for name, tensor in peft.get_peft_model_state_dict(model).items()}
    with pytest.raises(hq.UnsupportedError, match="load_peft_weights"):
        peft.set_peft_model_state_dict(model, averaged)


NEW_PROCESS = """
import sys

sys.modules["compressed_tensors"] = None  # Loading must not need it.

import torch, transformers as tf
from peft import PeftConfig, PeftModel, get_peft_model, set_peft_model_state_dict
from safetensors.torch import load_file, save_file

made, work = sys.argv[1:]
load = tf.AutoModelForCausalLM.from_pretrained
early = load(f"{made}/dense")

import hf_quant_plugin

models = {"early": PeftModel.from_pretrained(early, f"{work}/folded_adapter")}
bare = load_file(f"{work}/folded_adapter/adapter_model.safetensors")
for name, base, tensors in [
    ("load_file, of the dense model", "packed", load_file(f"{made}/adapter/adapter_model.safetensors")),
    ("load_file, of the folded model", "packed", bare),
    ("load_file, onto the dense model", "dense", bare),
    ("torch.load", "packed", torch.load(f"{work}/state.pt")),
]:
    models[name] = get_peft_model(load(f"{made}/{base}"), PeftConfig.from_pretrained(f"{made}/adapter"))
    set_peft_model_state_dict(models[name], tensors)
with torch.no_grad():
    save_file({name: model(torch.load(f"{work}/ids.pt")).logits for name, model in models.items()}, f"{work}/logits")
"""


@pytest.mark.slow
def test_neither_the_order_of_imports_nor_a_new_process_matters(made, tmp_path):
    model = peft.PeftModel.from_pretrained(load(made / "packed"), made / "adapter")
    model.save_pretrained(tmp_path / "folded_adapter")
    torch.save(peft.get_peft_model_state_dict(model), tmp_path / "state.pt")
    torch.save(IDS, tmp_path / "ids.pt")
    environment = {**os.environ, "HF_ASSETS_CACHE": constants.HF_ASSETS_CACHE}
    subprocess.run([sys.executable, "-c", NEW_PROCESS, made, tmp_path], check=True, env=environment)
    errors = {name: distance(found, adapted(made)) for name, found in load_file(tmp_path / "logits").items()}
    assert len(errors) == 5
    assert errors == pytest.approx(dict.fromkeys(errors, 0), abs=0.05)


def saved_by_another_process(made, folder, seed):
    """Train and save an adapter on the folded model in a fork, and return its logits."""

    def train():
        model = trained(load(made / "packed"), seed=seed)
        model.save_pretrained(folder)
        return logits(model).numpy()

    return torch.from_numpy(runs.Child(train).result())


@pytest.mark.filterwarnings("error::hf_quant_plugin.FallbackWarning")
def test_training_on_a_folded_model_resumes_from_a_bare_load_file(made, tmp_path):
    expected = saved_by_another_process(made, tmp_path / "adapter", seed=11)
    model = blank(made / "packed", made)
    peft.set_peft_model_state_dict(model, runs.tensors_in(tmp_path / "adapter"))
    assert distance(logits(model), expected) < 1e-4


@pytest.mark.slow
def test_a_damaged_note_in_the_cache_is_not_believed(made, tmp_path):
    saved_by_another_process(made, tmp_path / "adapter", seed=12)
    (record,) = (tmp_path / "assets/hf-quant-plugin/folds").iterdir()
    record.write_bytes(Folds().to_bytes())
    with pytest.warns(hq.FallbackWarning, match="load_peft_weights"):
        peft.set_peft_model_state_dict(blank(made / "packed", made), runs.tensors_in(tmp_path / "adapter"))


def test_an_adapter_is_saved_although_the_cache_cannot_be_written(made, tmp_path):
    (tmp_path / "assets").write_text("a file, where a folder is needed")
    trained(load(made / "packed")).save_pretrained(tmp_path / "adapter")
    assert (tmp_path / "adapter" / FOLDS_FILE).is_file()


def test_an_adapter_of_a_dense_model_leaves_nothing_in_the_cache(made, tmp_path):
    trained(load(made / "dense"), seed=13).save_pretrained(tmp_path / "adapter")
    assert not (tmp_path / "assets").exists()


@pytest.mark.slow
def test_a_resumed_trainer_goes_on_as_if_it_had_not_stopped(made, tmp_path):
    def train(**resume):
        model = peft.PeftModel.from_pretrained(load(made / "packed"), made / "adapter", is_trainable=True)
        settings = tf.TrainingArguments(tmp_path, max_steps=2, save_steps=1, report_to=[], use_cpu=True)
        tf.Trainer(model, settings, train_dataset=[{"input_ids": row, "labels": row} for row in IDS]).train(**resume)
        return logits(model.eval())

    expected = train()
    assert distance(train(resume_from_checkpoint=str(tmp_path / "checkpoint-1")), expected) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("replaced_by", [None, "dense"])
def test_folds_stay_with_a_model_whose_folder_is_gone(made, tmp_path, replaced_by):
    model = load(shutil.copytree(made / "packed", tmp_path / "packed"))
    shutil.rmtree(tmp_path / "packed")
    if replaced_by:
        shutil.copytree(made / replaced_by, tmp_path / "packed")
    model.save_pretrained(tmp_path / "copy")
    for base in (model, load(tmp_path / "copy")):
        assert distance(logits(peft.PeftModel.from_pretrained(base, made / "adapter")), adapted(made)) < 0.05


def test_a_dense_model_takes_no_folds_from_what_replaces_its_folder(made, tmp_path):
    model = load(shutil.copytree(made / "dense", tmp_path / "model"))
    shutil.rmtree(tmp_path / "model")
    shutil.copytree(made / "packed", tmp_path / "model")
    assert torch.equal(logits(peft.PeftModel.from_pretrained(model, made / "adapter")), adapted(made))


@pytest.mark.slow
def test_a_dense_model_with_folds_keeps_them_through_a_second_save(made, tmp_path):
    load(made / "packed").dequantize().save_pretrained(tmp_path / "first")
    load(tmp_path / "first").save_pretrained(tmp_path / "second")
    model = peft.PeftModel.from_pretrained(load(tmp_path / "second"), made / "adapter")
    assert distance(logits(model), adapted(made)) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral"])
def test_the_router_of_folded_experts_is_rescaled(tmp_path, kind):
    uneven(kind).save_pretrained(tmp_path / "dense")
    reference = trained(load(tmp_path / "dense"), target_modules=["q_proj"], target_parameters=["gate.weight"])
    reference.save_pretrained(tmp_path / "adapter")
    model = peft.PeftModel.from_pretrained(quantized(load(tmp_path / "dense"), SMOOTHED), tmp_path / "adapter")
    assert distance(logits(model), logits(reference)) < 1e-4


@pytest.mark.slow
def test_an_adapter_with_the_older_names_of_a_vision_model_is_rescaled(tmp_path):
    uneven("llava").save_pretrained(tmp_path / "dense")
    reader = partial(load, tmp_path / "dense", tf.AutoModelForImageTextToText)
    reference = trained(reader(), target_modules=["q_proj", "v_proj"])
    reference.save_pretrained(tmp_path / "adapter")
    tensors = runs.tensors_in(tmp_path / "adapter").items()
    older = {name.replace("model.language_model.", "language_model.model."): tensor for name, tensor in tensors}
    (tmp_path / "adapter/adapter_model.safetensors").write_bytes(save(older))
    model = quantized(reader(), SMOOTHED)
    model.load_adapter(str(tmp_path / "adapter"))
    assert distance(logits(model), logits(reference)) < 1e-4


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_what_cannot_be_rescaled_is_refused(made, tmp_path):
    trained(load(made / "dense"), peft.LoHaConfig(target_modules=["q_proj"])).save_pretrained(tmp_path)
    with pytest.raises(hq.UnsupportedError, match=r"LOHA.*--no-fold"):
        peft.PeftModel.from_pretrained(load(made / "packed"), tmp_path)
    trained(load(made / "dense"), init_lora_weights="pissa").save_pretrained(tmp_path)
    with pytest.raises(hq.UnsupportedError, match="changes its base"):
        peft.PeftModel.from_pretrained(load(made / "packed").dequantize(), tmp_path)
    rotated = quantized(load(made / "dense"), {"SpinQuantModifier": {"rotations": ["R1"]}})
    with pytest.raises(hq.UnsupportedError, match="rotated"):
        peft.PeftModel.from_pretrained(rotated, made / "adapter")


@pytest.mark.slow
def test_an_adapter_of_fused_experts_is_never_dropped(tmp_path):
    uneven("qwen3_moe").save_pretrained(tmp_path / "dense")
    reference = trained(load(tmp_path / "dense"), target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    reference.save_pretrained(tmp_path / "adapter")
    for fold in (True, False):
        with pytest.raises(hq.UnsupportedError, match="quantize ADAPTER"):
            peft.PeftModel.from_pretrained(quantized(load(tmp_path / "dense"), fold=fold), tmp_path / "adapter")


def with_last_scale(folds, **changes):
    return Folds((*folds.scales[:-1], replace(folds.scales[-1], **changes))).to_bytes()


DAMAGE = {
    "empty": lambda folds: b"",
    "noise": lambda folds: b"\x10" * 64,
    "short": lambda folds: with_last_scale(folds, rows=folds.scales[-1].rows[:5]),
    "negative": lambda folds: with_last_scale(folds, rows=-folds.scales[-1].rows),
    "another block": lambda folds: with_last_scale(folds, balance_layers=["model.layers.7.mlp.down_proj"]),
    "another list": lambda folds: with_last_scale(folds, smooth_layers=["model.blocks.0.mlp.up_proj"]),
    "another layer": lambda folds: with_last_scale(folds, balance_layers=["model.layers.0.mlp.fc2"]),
    "a scale without layers": lambda folds: save({"0.rows": folds.scales[0].rows}, {"folds": "[false, []]"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_record_stops_an_adapter_but_not_the_model(made, tmp_path, damage):
    folder = shutil.copytree(made / "packed", tmp_path / "packed")
    (folder / FOLDS_FILE).write_bytes(DAMAGE[damage](Folds.load(folder / FOLDS_FILE)))
    model = load(folder)
    with pytest.raises(hq.CheckpointError, match=FOLDS_FILE):
        peft.PeftModel.from_pretrained(model, made / "adapter")


@pytest.mark.slow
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
def test_scales_are_folded_where_that_pays_and_the_card_says_so(tmp_path, recipe, options, folds):
    dense = models.tiny("llama", models.NARROW, num_hidden_layers=1, hidden_size=128, intermediate_size=128)
    dense.model.layers[0].input_layernorm.weight.data[::8] *= 5
    model = copy.deepcopy(dense)
    hq.quantize(model, recipe, dataset=models.token_rows()[:2], progress=False, **options)
    model.save_pretrained(tmp_path)
    norms = [m.model.layers[0].input_layernorm.weight for m in (model, dense)]
    assert torch.equal(*norms) != folds
    assert (tmp_path / FOLDS_FILE).exists() == folds
    advice = "this one in vLLM and other readers; hf-quant-plugin rescales it" if folds else "applies unchanged"
    assert advice in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize("arguments", [{"recipe": runs.smoothed()}, {"recipe": "W4A16", "method": "awq"}])
def test_a_method_that_is_nothing_but_folding_contradicts_no_fold(made, arguments):
    with pytest.raises(hq.RecipeError, match="--no-fold"):
        quantized(load(made / "dense"), **arguments, fold=False)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "dequantize"), [("llama", True), ("qwen3_moe", False)])
def test_the_usual_qlora_script(tmp_path, kind, dequantize):
    models.tiny(kind, depth=1, dtype=torch.bfloat16).save_pretrained(tmp_path / "dense")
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
    assert model(IDS, labels=IDS).loss < before - 0.5
    assert not torch.equal(model.lm_head.weight, head)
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
