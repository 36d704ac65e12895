"""A loaded model behaves like any other model of transformers."""

import copy
import io

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from support import models
from support.models import IDS, distance
from support.packing import FIXTURES, edited, packed_layers
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from hf_quant_plugin import HfQuantConfig, UnsupportedError

KINDS = ["nvfp4", "kv_cache_fp8", "qwen3_moe_w4a16", "teq_asym_g128_lm_head"]


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(FIXTURES / folder, dtype=torch.float32, **options)


def stored(model):
    return {f"{n}.{leaf}": t.clone() for n, m in packed_layers(model).items() for leaf, t in m.stored_tensors().items()}


@pytest.mark.parametrize("kind", KINDS)
def test_casts_leave_packed_tensors_alone(kind):
    model = load(kind)
    before = stored(model)
    for cast, dtype in [
        (model.half, torch.float16),
        (lambda: model.to("cpu", torch.bfloat16), torch.bfloat16),
        (model.float, torch.float32),
    ]:
        assert cast()(IDS).logits.dtype == model.dtype == dtype
    for key, tensor in stored(model).items():
        assert tensor.dtype == before[key].dtype
        assert torch.equal(tensor.double(), before[key].double())
    assert all(tensor.is_meta for tensor in model.to("meta").state_dict().values())


@pytest.mark.parametrize("kind", KINDS)
def test_copies_are_independent(kind):
    model = load(kind)
    expected, pickled = models.logits(model), io.BytesIO()
    torch.save(model, pickled)
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)]
    for tensor in model.state_dict().values():
        tensor.zero_()
    del model
    assert all(torch.equal(models.logits(other), expected) for other in copies)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "offload_buffers"), [*((kind, True) for kind in KINDS), ("kv_cache_fp8", False)])
def test_offloading_to_disk(kind, offload_buffers, tmp_path):
    # Offloaded norms take another kernel, and rounded activations would magnify the last bit.
    options = {"quantization_config": HfQuantConfig(quantize_activations=False)}
    expected = models.logits(load(kind, **options))
    places = {f"model.{part}": "cpu" for part in ("embed_tokens", "layers.0", "norm", "rotary_emb")}
    places |= {"model.layers.1": "disk", "lm_head": "disk"}
    model = load(
        kind, device_map=places, offload_folder=tmp_path / "offload", offload_buffers=offload_buffers, **options
    )
    assert distance(models.logits(model), expected) < 1e-4
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(models.logits(load(tmp_path / "saved", device_map="auto", **options)), expected)


def test_footprint_is_the_files_and_repr_names_scheme_and_kernel(int4_folder):
    model = AutoModelForCausalLM.from_pretrained(int4_folder, quantization_config=HfQuantConfig(backend="reference"))
    models.logits(model)
    content = (int4_folder / "model.safetensors").read_bytes()
    size = len(content) - 8 - int.from_bytes(content[:8], "little")
    assert 0 <= model.get_memory_footprint() - size < 200
    assert "scheme=int4 group 16 asymmetric, kernel=reference" in repr(model)


@pytest.mark.parametrize("kind", KINDS)
def test_dequantize_gives_a_plain_model(kind, tmp_path):
    model = load(kind, quantization_config=HfQuantConfig(backend="reference", quantize_activations=False))
    expected = models.logits(model)
    assert model.dequantize() is model
    assert not packed_layers(model)
    model.tie_weights()
    model.save_pretrained(tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    again, info = load(tmp_path, output_loading_info=True)
    assert not info["missing_keys"]
    assert not info["unexpected_keys"]
    assert distance(models.logits(again), expected) < 1e-5


def test_dequantize_keeps_the_models_dtype_unless_it_is_given_one():
    assert load("nvfp4").bfloat16().dequantize().dtype == torch.bfloat16
    assert load("nvfp4").bfloat16().dequantize(torch.float32).dtype == torch.float32


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["kv_cache_fp8", "qwen3_moe_w4a16"])
def test_compiles_without_graph_breaks(kind):
    model = load(kind)
    model.model.layers = model.model.layers[:1]  # Tracing a second block would take as long, and show nothing new.
    torch.compiler.reset()
    with torch.no_grad():
        logits = torch.compile(model, backend="eager", fullgraph=True)(IDS, use_cache=False).logits
    assert distance(logits, models.logits(model)) < 1e-4


def test_other_heads(int4_folder):
    hidden = models.logits(AutoModelForCausalLM.from_pretrained(int4_folder).model)
    base = AutoModel.from_pretrained(int4_folder)
    classifier = AutoModelForSequenceClassification.from_pretrained(int4_folder)
    assert len(packed_layers(base)) == len(packed_layers(classifier)) == 14
    assert distance(models.logits(base), hidden) < 1e-4
    assert distance(models.logits(classifier.model), hidden) < 1e-4
    assert 0 < classifier.score.weight.std() < 0.1


def test_mismatched_sizes_can_be_ignored_for_dense_tensors(int4_folder):
    model = load(int4_folder, vocab_size=100, ignore_mismatched_sizes=True)
    assert 0.01 < model.lm_head.weight.std() < 0.03
    assert models.logits(model).shape[-1] == 100


def test_saving_over_the_files_that_the_model_is_mapped_from(int4_folder, tmp_path):
    folder = edited(int4_folder, tmp_path / "model")
    model = load(folder)
    expected = models.logits(model)
    model.save_pretrained(folder)
    assert torch.equal(models.logits(model), expected)
    assert torch.equal(models.logits(load(folder, disable_mmap=True)), expected)


def test_shards_and_state_dicts(int4_folder, tmp_path):
    model = load(int4_folder)
    model.save_pretrained(tmp_path, max_shard_size="5KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    from_memory = type(model).from_pretrained(None, config=model.config, state_dict=model.state_dict())
    assert torch.equal(models.logits(load(tmp_path)), models.logits(model))
    assert torch.equal(models.logits(from_memory), models.logits(model))


def with_lora(model, **options):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, **options))


def test_lora_gradients_are_those_of_the_dense_model(int4_folder):
    packed, dense = with_lora(load(int4_folder)), with_lora(load(int4_folder).dequantize())
    for model in (packed, dense):
        model(IDS, labels=IDS).loss.backward()
    pairs = [
        (a.grad, b.grad)
        for a, b in zip(*([p for p in m.parameters() if p.requires_grad] for m in (packed, dense)), strict=True)
    ]
    assert len(pairs) == 28
    assert all(distance(found, expected) < 5e-3 for found, expected in pairs)


def test_adapter_reloads_and_is_never_dropped(int4_folder, tmp_path):
    model = with_lora(load(int4_folder))
    expected = models.logits(model)
    assert distance(models.logits(load(int4_folder)), expected) > 0.01
    model.save_pretrained(tmp_path)
    assert torch.equal(models.logits(PeftModel.from_pretrained(load(int4_folder), tmp_path)), expected)
    direct = load(tmp_path)
    assert torch.equal(models.logits(direct), expected)
    direct.save_pretrained(tmp_path / "again")
    assert (tmp_path / "again/adapter_model.safetensors").is_file()
    with pytest.raises(UnsupportedError, match="dequantize"):
        model.merge_adapter()
    with pytest.raises(UnsupportedError, match="adapter"):
        model.get_base_model().save_pretrained(tmp_path / "base")
    assert torch.equal(models.logits(model), expected)
    model.dequantize()
    assert distance(models.logits(model.merge_and_unload()), expected) < 1e-3


@pytest.mark.slow
def test_adapters_on_packed_experts_reload(tmp_path):
    model = with_lora(load("qwen3_moe_w4a16"))
    assert any("experts.3.up_proj.lora_A" in name for name, _ in model.named_parameters())
    model.save_pretrained(tmp_path)
    later = load("qwen3_moe_w4a16")
    later.load_adapter(str(tmp_path))
    for again in (PeftModel.from_pretrained(load("qwen3_moe_w4a16"), tmp_path), load(tmp_path), later):
        assert torch.equal(models.logits(again), models.logits(model))
