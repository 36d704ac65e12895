"""Scales of the key-value cache, and the stand-in through which attention reaches the cache."""

import pytest
import torch
import transformers as tf
from support import models, runs
from support.packing import edited
from support.stock import stock_logits

from hf_quant_plugin import CheckpointError, UnsupportedError, load, quantize
from hf_quant_plugin.nn.quantized_cache import attention_modules, kv_heads, observe_kv

FP8_HEADS = {"num_bits": 8, "type": "float", "strategy": "attn_head"}
#: Coarse enough to show in the logits.
INT3_HEADS = {"num_bits": 3, "symmetric": False, "strategy": "attn_head"}


def with_cache(model, cache):
    recipe = {"QuantizationModifier": {"scheme": "W8A16", "ignore": ["lm_head"], "kv_cache_scheme": cache}}
    quantize(model, recipe, dataset=models.tokens(), backend="reference", progress=False)
    return model


def uneven():
    """The first head's keys and values are larger than the second's."""
    model = models.tiny(num_hidden_layers=1, num_key_value_heads=2)
    attention = model.model.layers[0].self_attn
    for layer in (attention.k_proj, attention.v_proj):
        layer.weight.data[: attention.head_dim] *= 5
    return model


def sparse():
    torch.manual_seed(0)
    sizes = {"vocab_size": models.VOCAB_SIZE, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "index_n_heads": 2, "index_topk": 4}
    return tf.GlmMoeDsaForCausalLM(tf.GlmMoeDsaConfig(**sizes, **heads, q_lora_rank=32, kv_lora_rank=32)).eval()


def test_each_head_gets_the_scale_of_its_own_range():
    with torch.no_grad():
        cached = uneven()(models.tokens(), use_cache=True).past_key_values.layers[0]
    attention = with_cache(uneven(), FP8_HEADS).model.layers[0].self_attn
    for scale, states in ((attention.k_scale, cached.keys), (attention.v_scale, cached.values)):
        torch.testing.assert_close(scale, states.abs().amax((0, 2, 3)).view(2, 1, 1) / 448, rtol=0.02, atol=0)


@pytest.mark.slow
def test_scales_per_head_reload_here_and_in_stock_transformers(tmp_path):
    folders, ours = [tmp_path / "fp8", tmp_path / "int3"], []
    for folder, cache in zip(folders, (FP8_HEADS, INT3_HEADS), strict=True):
        model = with_cache(uneven(), cache)
        model.save_pretrained(folder)
        ours.append(models.logits(model))
        assert torch.equal(models.logits(load(folder, backend="reference")), ours[-1])
    assert models.distance(*ours) > 0.02
    for mine, theirs in zip(ours, stock_logits(folders, models.IDS), strict=True):
        assert models.distance(theirs, mine) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1,), (1, 1, 1), (4, 1, 1), (2,)])
def test_scales_must_match_the_heads(shape, tmp_path):
    with_cache(uneven(), FP8_HEADS).save_pretrained(tmp_path / "good")
    name = "model.layers.0.self_attn.k_scale"
    with pytest.raises(CheckpointError, match=rf"{name}.*2 heads"):
        load(edited(tmp_path / "good", tmp_path / "bad", lambda state: state.update({name: torch.ones(shape)})))


@pytest.mark.parametrize("name", ["llama", "gemma3", "phi3", "opt", "gpt2", "t5"])
def test_heads_are_counted_as_attention_writes_them(name):
    model, seen = models.tiny(name), []
    attention = next(iter(attention_modules(model).values()))
    with observe_kv(attention, lambda key, _: seen.append(key.shape[1])):
        models.logits(model)
    assert seen == [kv_heads(attention, model.config)]


def test_a_latent_cache_has_no_heads():
    with pytest.raises(UnsupportedError, match=r"latent.*use 'tensor'"):
        with_cache(sparse(), FP8_HEADS)


def test_without_a_cache_the_stand_in_changes_nothing():
    model, batch, seen = sparse(), {"input_ids": models.IDS, "use_cache": False}, []
    expected = models.logits(model, batch)
    with observe_kv(model.model.layers[0].self_attn, lambda *states: seen.append(states)):
        assert torch.equal(models.logits(model, batch), expected)
        assert seen
    with_cache(model, {"num_bits": 8, "type": "float"})
    assert torch.equal(models.logits(model, batch), models.logits(model, {**batch, "use_cache": True}))


@pytest.mark.slow
def test_a_streamed_run_stores_scales_per_head(source, tmp_path):
    runs.run(source, tmp_path / "out", runs.recipe(kv_cache_scheme=FP8_HEADS))
    model = load(tmp_path / "out")
    assert model.model.layers[0].self_attn.v_scale.shape == (model.config.num_key_value_heads, 1, 1)
    assert models.logits(model).isfinite().all()
