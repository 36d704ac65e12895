"""Architectures and checkpoints that are easily misread."""

import pytest
import torch
import transformers as tf
from support import models
from support.packing import edited, packed_layers
from support.runs import NEAREST, recipe, run

from hf_quant_plugin import CheckpointError, FallbackWarning, UnsupportedError, load, quantize
from hf_quant_plugin.cli import main
from hf_quant_plugin.modeling.blocks import find_towers


def quantized(model, chosen=NEAREST, **options):
    quantize(model, chosen, progress=False, **options)
    return model


@pytest.mark.parametrize("scheme", ["FP8_DYNAMIC", "W8A8"])
def test_scales_without_a_config_are_not_dropped_silently(tmp_path, scheme):
    quantized(models.tiny(), recipe(scheme=scheme)).save_pretrained(tmp_path / "packed")
    folder = edited(tmp_path / "packed", tmp_path / "bare", config=lambda config: config.pop("quantization_config"))
    with pytest.raises(UnsupportedError, match="no quantization_config"):
        load(folder)
    with pytest.raises(UnsupportedError, match="no quantization_config"):
        tf.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["memory", "memory, after a forward pass", "files"])
def test_rwkv_which_rescales_its_weights_in_place(tmp_path, route):
    torch.manual_seed(0)
    config = tf.RwkvConfig(vocab_size=96, hidden_size=32, num_hidden_layers=2, rescale_every=1, layer_norm_epsilon=1e-9)
    tf.RwkvForCausalLM(config).save_pretrained(tmp_path / "dense")
    expected, options = models.logits(model := load(tmp_path / "dense")), {"dataset": models.token_rows()[:2]}
    if route == "files":
        run(tmp_path / "dense", tmp_path / "out", "W8A16", **options)
    else:
        quantized(load(tmp_path / "dense") if route == "memory" else model, "W8A16", **options).save_pretrained(
            tmp_path / "out"
        )
    assert models.distance(models.logits(load(tmp_path / "out")), expected) < 0.03


def test_a_linear_that_is_stored_without_the_weight_suffix(tmp_path):
    model = models.tiny()
    renaming = {r"mlp\.down_weight": "mlp.down_proj.weight"}
    model.save_pretrained(tmp_path / "plain")

    def rename(tensors):
        tensors.update({k.replace("down_proj.weight", "down_weight"): tensors.pop(k) for k in list(tensors)})

    model = load(edited(tmp_path / "plain", tmp_path / "dense", rename), key_mapping=renaming)
    quantized(model).save_pretrained(tmp_path / "out")
    reloaded = load(tmp_path / "out", key_mapping=renaming)
    assert len(packed_layers(reloaded)) == 14
    assert torch.equal(models.logits(reloaded), models.logits(model))


@pytest.mark.parametrize("strategy", ["channel", "tensor"])
def test_experts_whose_codes_are_stacked(tmp_path, strategy):
    (model := models.tiny("granite_moe")).save_pretrained(tmp_path / "dense")

    def to_fp8(tensors):
        for name in [name for name, tensor in tensors.items() if tensor.dim() == 3]:
            scale = tensors[name].abs().amax(2 if strategy == "channel" else (1, 2), keepdim=True) / 448
            tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale"] = scale if strategy == "channel" else scale.flatten()
            exact[name] = tensors[name].float() * scale

    group = {"targets": ["re:.*put_linear$"], "weights": {"num_bits": 8, "type": "float", "strategy": strategy}}
    settings = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"a": group}}
    settings |= {"quantization_status": "compressed"}
    exact = {}
    folder = edited(tmp_path / "dense", tmp_path / "fp8", to_fp8, lambda c: c.update(quantization_config=settings))
    expected = models.logits(load(edited(tmp_path / "dense", tmp_path / "exact", lambda all: all.update(exact))))
    with pytest.warns(FallbackWarning, match="expanded"):
        assert models.distance(expected, models.logits(model)) > 0
        assert models.distance(models.logits(load(folder)), expected) < 1e-5
    assert main(["inspect", str(folder)]) == 0


def test_targets_and_ignore_under_a_servers_fused_names(tmp_path):
    model = quantized(models.tiny(), recipe(scheme="FP8_DYNAMIC", ignore=["lm_head", r"re:.*0\.self_attn\.[qkv]_"]))
    model.save_pretrained(tmp_path / "out")

    def as_vllm_names_them(config):
        (group,) = config["quantization_config"]["config_groups"].values()
        group["targets"] = ["re:.*(qkv|gate_up|o|down)_proj$"]
        config["quantization_config"]["ignore"] = ["lm_head", "model.layers.0.self_attn.qkv_proj"]

    folder = edited(tmp_path / "out", tmp_path / "fused", config=as_vllm_names_them)
    assert torch.equal(models.logits(load(folder)), models.logits(model))
    assert main(["inspect", str(folder)]) == 0


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "t5", "gpt2"])
def test_parameters_are_counted_as_in_the_dense_model(name):
    dense, packed = models.tiny(name, tie_word_embeddings=True), models.tiny(name, tie_word_embeddings=True)
    quantized(packed, recipe(ignore=[]))
    assert packed.num_parameters() == dense.num_parameters()
    assert packed.num_parameters(only_trainable=True) == sum(p.numel() for p in packed.parameters() if p.requires_grad)


@pytest.mark.slow
def test_a_trainer_evaluates_and_predicts(int4_folder, tmp_path):
    model, rows = load(int4_folder), [{"input_ids": row, "labels": row} for row in models.IDS]
    trainer = tf.Trainer(model, tf.TrainingArguments(tmp_path, report_to=[], use_cpu=True), eval_dataset=rows)
    expected = model(models.IDS, labels=models.IDS).loss.item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-4)
    assert trainer.predict(rows).metrics["test_loss"] == pytest.approx(expected, rel=1e-4)


def test_towers_are_found_inside_a_model_that_wraps_them():
    wrapper = torch.nn.ModuleDict({"thinker": models.tiny("llava")})
    assert "thinker.model.vision_tower" in find_towers(wrapper)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["differs", "fails"])
def test_the_reload_check_stops_a_model_that_packed_layers_cannot_serve(source, tmp_path, monkeypatch, fault):
    forward = tf.models.llama.modeling_llama.LlamaMLP.forward

    def picky(mlp, x):
        if type(mlp.up_proj) is torch.nn.Linear:
            return forward(mlp, x)
        return mlp.up_proj.weight.mul_(1) if fault == "fails" else -forward(mlp, x)

    monkeypatch.setattr(tf.models.llama.modeling_llama.LlamaMLP, "forward", picky)
    with pytest.raises(CheckpointError, match=f"{fault}.*--no-reload-check"):
        run(source, tmp_path / "out", NEAREST)
    assert not (tmp_path / "out").exists()
    monkeypatch.setattr(
        "hf_quant_plugin.make.calibration.passes.quantization.solve", lambda *_: pytest.fail("solved again")
    )
    chosen = "QuantizationModifier: {targets: [Linear], ignore: [lm_head], scheme: W8A16}"
    assert main(["quantize", str(source), "-o", str(tmp_path / "out"), "-r", chosen, "--no-reload-check"]) == 0


def test_a_model_that_cannot_be_run_without_data_says_so(tmp_path):
    models.tiny("vit").save_pretrained(tmp_path / "dense")
    with pytest.warns(FallbackWarning, match="reloads, but was not run"):
        run(tmp_path / "dense", tmp_path / "out", recipe(ignore=["classifier"]))


@pytest.mark.parametrize("arguments", [{"save_compressed": False}, {"quantization_format": "int-quantized"}])
def test_llm_compressors_save_arguments_are_reported(int4_folder, tmp_path, arguments, recwarn):
    load(int4_folder).save_pretrained(tmp_path, save_compressed=True, quantization_format="pack-quantized")
    assert not recwarn
    with pytest.warns(FallbackWarning, match=f"{min(arguments)}.* is not honoured"):
        load(int4_folder).save_pretrained(tmp_path, **arguments)


def test_a_config_that_builds_long_lists_is_refused_by_the_auto_classes_too(tmp_path):
    quantized(models.tiny("qwen3")).save_pretrained(tmp_path / "out")
    folder = edited(
        tmp_path / "out", tmp_path / "deep", config=lambda c: c.update(num_hidden_layers=10**9, layer_types=None)
    )
    with pytest.raises(CheckpointError, match="num_hidden_layers"):
        tf.AutoModelForCausalLM.from_pretrained(folder)
