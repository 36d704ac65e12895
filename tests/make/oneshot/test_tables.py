"""Recipes and options that pack the embedding and the head."""

import json

import pytest
import torch
from support import models, stock
from support.runs import NEAREST, assert_same_checkpoint, recipe, run, tensors_in

import hf_quant_plugin as hq
from hf_quant_plugin.errors import RecipeError
from hf_quant_plugin.nn.embedding import PackedEmbedding
from hf_quant_plugin.nn.linear import PackedLinear

pytestmark = pytest.mark.slow

DATA = list(models.tokens())
TIED = {"tie_word_embeddings": True}
EVERYTHING = recipe(targets=["Linear", "Embedding"], ignore=[])


def quantized(kind="llama", recipe=None, changes=TIED, **options):
    model = models.tiny(kind, **changes)
    return model, hq.quantize(model, recipe, dataset=DATA, progress=False, **options)


def shares_tensors(model):
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    return isinstance(head, PackedLinear) and head.weight_packed is table.weight_packed


@pytest.mark.parametrize("kind", ["llama", "gemma3", "gemma4", "gpt2", "opt", "t5", "bart", "llava", "bert"])
def test_a_tied_table_is_stored_and_held_once(kind, tmp_path):
    expected, count = models.logits(dense := models.tiny(kind, **TIED)), dense.num_parameters()
    model, _ = quantized(kind, "W8A16", embedding_bits=8, method="rtn")
    assert models.distance(models.logits(model), expected) < 0.05
    model.save_pretrained(tmp_path)
    rows = [name for name, tensor in tensors_in(tmp_path).items() if tensor.shape == (models.VOCAB_SIZE, 16)]
    assert len(rows) == 1 + (kind == "gemma4")
    assert all(name.endswith("weight_packed") for name in rows)
    loaded = type(model).from_pretrained(tmp_path)
    for packed in (model, loaded, loaded.to(torch.float32)):
        assert isinstance(packed.get_input_embeddings(), PackedEmbedding)
        assert shares_tensors(packed)
        assert packed.num_parameters() == count
    assert torch.equal(models.logits(loaded), models.logits(model))
    loaded.dequantize()
    assert loaded.get_input_embeddings().weight is loaded.get_output_embeddings().weight
    assert models.distance(models.logits(loaded), models.logits(model)) < 1e-3


@pytest.mark.parametrize(("kind", "tied"), [("llama", False), ("gemma3", True), ("gemma4", True)])
def test_both_routes_write_the_same_tables(kind, tied, tmp_path):
    source = models.saved(tmp_path / "dense", kind, tie_word_embeddings=tied)
    run(source, tmp_path / "streamed", embedding_bits=5)
    model = hq.load(source)
    hq.quantize(model, dataset=models.token_rows(), embedding_bits=5, progress=False)
    model.save_pretrained(tmp_path / "memory")
    assert_same_checkpoint(tmp_path / "streamed", tmp_path / "memory")
    assert hq.evaluate(tmp_path / "streamed", base_model=source, dataset=models.token_rows(seed=1)).kl < 0.02


def test_compressed_tensors_decodes_our_tables_to_the_same_logits(tmp_path):
    expected = []
    for kind, tied in [("llama", True), ("llama", False), ("gemma3", True)]:
        model, _ = quantized(kind, EVERYTHING, {"tie_word_embeddings": tied})
        model.save_pretrained(tmp_path / str(len(expected)))
        expected.append(models.logits(model))
    found = stock.stock_logits(sorted(tmp_path.iterdir()), models.IDS, dequantize=True)
    assert max(map(models.distance, found, expected)) < 1e-3


def test_a_tied_table_is_rounded_for_the_heads_inputs():
    """Against rounding to nearest on the same grid, with final states that have few strong directions."""

    def head_error(method):
        model = models.tiny("llama", **TIED)
        model.model.norm.weight.data[:8] *= 20
        dense = model.lm_head.weight.detach().clone()
        states = model.model(models.tokens(seed=3)).last_hidden_state.detach()
        hq.quantize(model, "W8A16", dataset=DATA, embedding_bits=4, method=method, progress=False)
        return (states @ (model.lm_head.dequantize() - dense).T).norm()

    assert head_error("realign") < 0.8 * head_error("rtn")


def test_a_head_that_is_ignored_keeps_the_dense_values(tmp_path):
    original = models.tiny("llama", **TIED).lm_head.weight
    model, _ = quantized(recipe=recipe(targets=["Linear", "Embedding"]))
    model.save_pretrained(tmp_path)
    loaded = hq.load(tmp_path)
    assert isinstance(loaded.get_input_embeddings(), PackedEmbedding)
    assert torch.equal(loaded.lm_head.weight, original)
    assert not json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"]


def test_a_pattern_for_linears_takes_no_table():
    model, report = quantized(recipe=recipe(targets=["re:model.*"]))
    assert type(model.get_input_embeddings()) is torch.nn.Embedding
    assert "A table needs its own target" in " ".join(report.fallbacks)


@pytest.mark.parametrize(
    ("modifier", "more", "tied"),
    [
        ("GPTQModifier", {}, True),
        ("GPTQModifier", {}, False),
        ("AutoRoundModifier", {"iters": 2}, True),
        ("RealignModifier", {"scheme": "W8A8"}, False),
    ],
)
def test_every_quantizer_takes_tables(modifier, more, tied, tmp_path):
    changes = {"tie_word_embeddings": tied}
    model, _ = quantized(recipe=recipe(modifier, targets=["Linear", "Embedding"], ignore=[], **more), changes=changes)
    model.save_pretrained(tmp_path)
    assert isinstance(model.get_input_embeddings(), PackedEmbedding)
    assert models.distance(models.logits(hq.load(tmp_path)), models.logits(models.tiny(**changes))) < 0.05


def test_a_rotation_parts_a_tied_table_from_its_head():
    steps = {"SpinQuantModifier": {}, **EVERYTHING["stage"]["default_modifiers"]}
    model, _ = quantized(recipe=steps)
    assert models.distance(models.logits(model), models.logits(models.tiny(**TIED))) < 0.05


def test_teq_refuses_a_table():
    with pytest.raises(RecipeError, match=r"cannot quantize the table model\.embed_tokens"):
        quantized(recipe=recipe("TEQModifier", targets=["Linear", "Embedding"]))


def test_lora_trains_beside_a_packed_table():
    peft = pytest.importorskip("peft")
    model, _ = quantized(recipe=EVERYTHING)
    before = models.logits(model)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["embed_tokens", "q_proj"]))
    assert models.distance(models.logits(adapted), before) < 1e-4
    adapted(models.IDS, labels=models.IDS).loss.backward()
    assert model.get_input_embeddings().lora_embedding_A["default"].grad.any()


def test_a_tall_head_is_solved_in_slices_to_the_same_result(monkeypatch):
    whole, _ = quantized(embedding_bits=4, method="gptq")
    monkeypatch.setattr("hf_quant_plugin.make.recipes.plan.Layer.rows_at_once", 200)
    sliced, _ = quantized(embedding_bits=4, method="gptq")
    assert (sliced.lm_head.dequantize() == whole.lm_head.dequantize()).float().mean() > 0.99


@pytest.mark.parametrize(("vocabulary", "noted"), [(512, True), (16, False)])
def test_large_dense_tables_are_pointed_out(vocabulary, noted):
    model = models.tiny("llama", vocab_size=vocabulary)
    notes = hq.quantize(model, NEAREST, progress=False).notes
    assert any("--embedding-bits" in note for note in notes) == noted
