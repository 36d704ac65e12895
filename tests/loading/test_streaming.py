"""A meta model and its weight reader must hold exactly what `from_pretrained` loads."""

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file
from support import models
from support.models import saved
from support.runs import edit_json, rewrite

from hf_quant_plugin import CheckpointError, UnsupportedError
from hf_quant_plugin.checkpoint import shards, tensors
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.loading.streaming import open_dense
from hf_quant_plugin.nn.experts import split_experts


def assert_opens_as_loaded(folder):
    opened = open_dense(CheckpointSource.of(folder))
    loaded = type(opened.model).from_pretrained(folder)
    split_experts(loaded)
    expected = dict(loaded.named_parameters(remove_duplicate=False))
    found = dict(opened.model.named_parameters(remove_duplicate=False))
    assert found.keys() == expected.keys()
    assert dict(opened.model.named_parameters()).keys() == dict(loaded.named_parameters()).keys()
    for name, parameter in found.items():
        assert parameter.is_meta
        assert parameter.dtype == expected[name].dtype
        torch.testing.assert_close(opened.weights.read(name), expected[name].data, rtol=0, atol=0, msg=name)
    buffers = [dict(model.named_buffers(remove_duplicate=False)) for model in (opened.model, loaded)]
    torch.testing.assert_close(*buffers, rtol=0, atol=0)
    assert opened.model.config.to_dict() == loaded.config.to_dict()
    assert not opened.model.training
    return opened


def edit_config(folder, **changes):
    edit_json(folder / "config.json", **changes)


def qwen3_vl_moe():
    text = {
        "vocab_size": models.NARROW["vocab_size"],
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    text |= {"num_key_value_heads": 1, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": []}
    return tf.Qwen3VLMoeForConditionalGeneration(tf.Qwen3VLMoeConfig(text_config=text, vision_config=vision))


@pytest.mark.parametrize("kind", models.STORED)
def test_every_tensor_equals_the_loaded_one(tmp_path, kind):
    assert_opens_as_loaded(saved(tmp_path, kind, max_shard_size="20KB"))


def test_experts_that_are_stored_fused_although_the_architecture_splits_them(tmp_path):
    models.tiny("mixtral", models.NARROW, dtype=torch.bfloat16).save_pretrained(tmp_path, save_original_format=False)
    assert_opens_as_loaded(tmp_path)


@pytest.mark.parametrize("transposed", [False, True])
def test_experts_that_loading_transposes(tmp_path, transposed):
    qwen3_vl_moe().save_pretrained(tmp_path)
    if transposed:
        rewrite(tmp_path, lambda all: {k: t.mT.contiguous() if ".experts." in k else t for k, t in all.items()})
    assert_opens_as_loaded(tmp_path)


def test_projections_that_loading_splits(tmp_path):
    config = tf.NomicBertConfig(
        vocab_size=models.NARROW["vocab_size"],
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    tf.NomicBertModel(config).save_pretrained(tmp_path)
    assert any("Wqkv" in name for name in load_file(tmp_path / "model.safetensors"))
    assert_opens_as_loaded(tmp_path)


def test_float16_t5_keeps_some_layers_wide_and_ties_four_ways(tmp_path):
    models.tiny("t5", models.NARROW, dtype=torch.float16).save_pretrained(tmp_path)
    opened = assert_opens_as_loaded(tmp_path)
    assert {parameter.dtype for parameter in opened.model.parameters()} == {torch.float16, torch.float32}


def test_old_checkpoint_without_prefix_or_dtype(tmp_path):
    saved(tmp_path, "gpt2", dtype=torch.float16)
    rewrite(tmp_path, lambda all: {name.removeprefix("transformer."): t for name, t in all.items()})
    edit_config(tmp_path, dtype=None)
    assert assert_opens_as_loaded(tmp_path).model.dtype == torch.float16


def test_weights_in_another_dtype_than_the_config_says(tmp_path):
    edit_config(saved(tmp_path, dtype=torch.float32), dtype="bfloat16")
    assert_opens_as_loaded(tmp_path)


@pytest.mark.parametrize("offset", [0, 1])
def test_both_halves_of_a_tie_are_stored(tmp_path, offset):
    rewrite(saved(tmp_path), lambda all: {**all, "lm_head.weight": all["model.embed_tokens.weight"] + offset})
    model = assert_opens_as_loaded(tmp_path).model
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (offset == 0)


def test_only_the_head_of_a_tie_is_stored(tmp_path):
    rewrite(saved(tmp_path), lambda all: all.update({"lm_head.weight": all.pop("model.embed_tokens.weight")}))
    assert_opens_as_loaded(tmp_path)


def test_pickled_weights(tmp_path):
    torch.save(load_file(saved(tmp_path) / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    source = assert_opens_as_loaded(tmp_path).weights
    source.read("lm_head.weight").zero_()
    assert source.read("lm_head.weight").any()


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_reads_take_one_expert_or_a_few_rows(tmp_path, monkeypatch, kind):
    opened = open_dense(CheckpointSource.of(saved(tmp_path, kind)))
    table = opened.weights.read("model.embed_tokens.weight")
    sizes, as_bytes = [], tensors.as_bytes
    monkeypatch.setattr(tensors, "as_bytes", lambda tensor: sizes.append(tensor.numel()) or as_bytes(tensor))
    weight = opened.weights.read("model.layers.1.mlp.experts.2.down_proj.weight")
    ids = torch.tensor([[95, 0, 7], [7, 7, 3]])
    assert torch.equal(opened.weights.rows("model.embed_tokens.weight", ids), table[ids])
    assert sizes == [weight.numel(), 4 * 32]
    with pytest.raises(IndexError):
        opened.weights.rows("model.embed_tokens.weight", torch.tensor([models.NARROW["vocab_size"]]))


def test_opening_by_headers_reads_no_values(tmp_path, monkeypatch):
    saved(tmp_path, "glm4_moe")
    monkeypatch.setattr(tensors, "as_bytes", lambda *_: pytest.fail("a tensor was read"))
    assert len(open_dense(CheckpointSource.of(tmp_path), values=False).model.model.layers[1].mlp.experts) == 4


def _cut(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])


def _without(word):
    return lambda folder: rewrite(folder, lambda all: {name: t for name, t in all.items() if word not in name})


def _index(text):
    def damage(folder):
        (folder / "model.safetensors").rename(folder / "a.safetensors")
        (folder / shards.INDEX).write_text(text)

    return damage


_Q = "model.layers.0.self_attn.q_proj.weight"
DAMAGE = {
    "cut off": _cut,
    "has no weights": lambda folder: (folder / "model.safetensors").unlink(),
    "lacks b.safetensors": _index('{"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}'),
    "lies outside": _index('{"weight_map": {"a": "../a.safetensors"}}'),
    "index.json is damaged": _index('{"weight_map": '),
    "lacks 1 of the tensors.*layers.1.input_layernorm": _without("1.input_layernorm"),
    "lacks 2 of the tensors.*embed_tokens": lambda f: (_without("embed")(f), _without("lm_head")(f)),
    "layers.0.mlp.experts.gate_up_proj": _without("0.block_sparse_moe.experts.3.w1"),
    "layers.0.mlp.experts.down_proj": _without("0.block_sparse_moe.experts.3.w2"),
    r"has the shape \[96, 32\]": lambda folder: edit_config(folder, vocab_size=97),
    "is already quantized. Start": lambda folder: edit_config(folder, quantization_config={"quant_method": "hqq"}),
    "q_proj.weight is stored as torch.int8": lambda f: rewrite(f, lambda all: {**all, _Q: all[_Q].to(torch.int8)}),
    "its tensor .*weight_scale": lambda f: rewrite(f, lambda all: {**all, f"{_Q}_scale": torch.ones(1)}),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_bad_sources_are_refused_by_name(tmp_path, message):
    DAMAGE[message](saved(tmp_path, "mixtral"))
    with pytest.raises((CheckpointError, UnsupportedError), match=message):
        open_dense(CheckpointSource.of(tmp_path), values=False)


def test_a_file_that_changes_during_the_run_is_noticed(tmp_path):
    source = open_dense(CheckpointSource.of(saved(tmp_path))).weights
    _cut(tmp_path)
    with pytest.raises(CheckpointError, match="changed while"):
        source.read(_Q)


def test_digest_follows_one_changed_weight_and_not_the_folder(tmp_path):
    first, second = saved(tmp_path / "a"), saved(tmp_path / "b")
    assert CheckpointSource.of(first).digest() == CheckpointSource.of(second).digest()
    content = bytearray((second / "model.safetensors").read_bytes())
    content[-5000] ^= 1
    (second / "model.safetensors").write_bytes(content)
    assert CheckpointSource.of(first).digest() != CheckpointSource.of(second).digest()
