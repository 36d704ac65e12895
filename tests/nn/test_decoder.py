"""A new token in one C call, through `generate` and through the model's own `forward`, against stock code."""

import copy

import pytest
import torch
import transformers
from support import models, packing
from support.fusing import (
    CACHE,
    FAMILIES,
    PADDED,
    assert_same,
    filled,
    first,
    generate,
    halve,
    module_calls,
    pair,
    step,
)
from torch import nn
from transformers import DynamicCache, LogitsProcessorList, StoppingCriteriaList

from hf_quant_plugin import quantize
from hf_quant_plugin.nn.dense import accelerate_dense

WHOLE = [kind for kind in FAMILIES if kind != "gemma4_text/shared"]


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def calls_of(module, action):
    with module_calls() as called:
        action()
    return called.count(module)


def states_of(cache):
    """Each layer's length and tensors."""
    tensors = [
        [layer.keys, layer.values] if hasattr(layer, "keys") else [layer.conv_states[0], layer.recurrent_states[0]]
        for layer in cache.layers
    ]
    return [int(getattr(layer, "get_seq_length", int)()) for layer in cache.layers], tensors


@pytest.mark.parametrize("kind", WHOLE)
def test_only_the_prompt_calls_the_blocks_and_a_hand_written_loop_agrees(kind):
    ours, stock = pair(kind)
    assert calls_of(first(ours), lambda: generate(ours)) == 1
    ids = models.tokens(2, 12, vocabulary=99)
    cache, logits = filled(ours, ids[:, :3]), []
    parts = ids[:, 3:].split(1, 1)
    assert calls_of(first(ours), lambda: logits.extend(step(ours, part, cache) for part in parts)) == 0
    assert models.distance(torch.cat(logits, 1), stock(ids).logits[:, 3:]) < 2e-4


@pytest.mark.parametrize("kind", ["llama", "granite", "gemma3_text", "qwen3_5_text"])
def test_generate_calls_no_module_for_a_new_token_and_leaves_the_stock_cache(kind):
    ours, stock = pair(kind)
    assert calls_of(ours.lm_head, lambda: generate(ours)) == 1
    # 70 tokens take two runs, and the end of the text cuts the second short.
    how = {"attention_mask": PADDED > 0, "max_new_tokens": 90, "min_new_tokens": 70, "return_dict_in_generate": True}
    actual, expected = (model.generate(PADDED, eos_token_id=[*range(2, 99)], **how) for model in (ours, stock))
    assert torch.equal(actual.sequences, expected.sequences)
    assert actual.sequences.shape[1] < 94
    torch.testing.assert_close(states_of(actual[CACHE]), states_of(expected[CACHE]), atol=2e-3, rtol=0)


@pytest.mark.parametrize("embedding_bits", [3, 4, 8])
@pytest.mark.parametrize(("kind", "dtype"), [("llama", torch.float32), ("gemma3_text", torch.bfloat16)])
def test_a_packed_embedding_and_head(kind, dtype, embedding_bits):
    ours = pair(kind, dtype=dtype, tie_word_embeddings=True)[1].dequantize()
    quantize(ours, "W4A16", method="rtn", embedding_bits=embedding_bits, progress=False)
    stock = copy.deepcopy(ours)
    accelerate_dense(stock, "reference")
    generate(ours)  # The first new token checks the embedding against its own code.
    assert calls_of(ours.model.embed_tokens, lambda: generate(ours)) == 1
    actual, expected = (step(model, PADDED[:, 3:], filled(model, PADDED[:, :3])) for model in (ours, stock))
    assert models.distance(actual, expected) < (2e-4 if dtype == torch.float32 else 0.05)


LONGROPE = {"short_factor": [1.0] * 8, "long_factor": [8.0] * 8, "original_max_position_embeddings": 8}


@pytest.mark.parametrize("rope", [{"rope_type": "longrope", **LONGROPE}, {"rope_type": "dynamic"}])
def test_angles_that_change_with_the_length(rope):
    ours, stock = pair(max_position_embeddings=8, rope_parameters={"rope_theta": 100.0, "factor": 4.0, **rope})
    assert_same(ours, stock, count=12)


def test_a_window_holds_in_a_cache_that_keeps_every_token():
    ours, stock = pair("mistral")
    actual, expected = (generate(model, count=9, **{CACHE: DynamicCache()}) for model in (ours, stock))
    assert models.distance(actual, expected) < 2e-4


@pytest.mark.parametrize(("context", "whole"), [(64, False), (2**16, True)])
def test_a_text_beyond_the_probed_length_goes_through_the_blocks(context, whole):
    ours, _ = pair("llama")
    ours.config.max_position_embeddings = context
    cache = filled(ours, PADDED[1:])
    for layer in cache.layers:
        layer.keys = layer.values = layer.keys.new_zeros(*layer.keys.shape[:2], 2**15 + 1, layer.keys.shape[3])
    assert calls_of(first(ours), lambda: step(ours, PADDED[1:, :1], cache)) == (0 if whole else 1)


def test_embeddings_as_the_prompt_and_a_cache_that_goes_on():
    def two_turns(model):
        cache = DynamicCache(config=model.config)
        answer = model.generate(inputs_embeds=model.model.embed_tokens(PADDED[1:]), max_new_tokens=4, **{CACHE: cache})
        return generate(model, torch.cat([PADDED[1:], answer.clamp(min=1), PADDED[1:]], 1), **{CACHE: cache})

    assert models.distance(*map(two_turns, pair("qwen3_5_text"))) < 2e-4


def test_a_model_that_reads_images_runs_its_text_in_one_call():
    ours = packing.pack(models.tiny("qwen3_5_moe", depth=4), ignore=("lm_head", "re:.*visual.*"), backend="auto")
    stock = copy.deepcopy(ours)
    accelerate_dense(stock, "reference")
    assert_same(ours, stock)
    assert calls_of(ours.model.language_model.layers[0], lambda: generate(ours)) == 1


@pytest.mark.parametrize("path", ["", "model", "model.embed_tokens", "model.layers.1", "model.norm", "lm_head"])
def test_a_hook_outside_the_blocks_sees_every_token(path):
    ours, _ = pair()
    generate(ours)
    seen = []
    ours.get_submodule(path).register_forward_hook(lambda *_: seen.append(1))
    generate(ours, count=5)
    assert len(seen) == 5


CHANGES = {
    "fewer blocks": lambda m: m.model.layers.pop(1),
    "fewer blocks by the config": lambda m: setattr(m.config, "num_hidden_layers", 1),
    "another order": lambda m: m.model.layers.append(m.model.layers.pop(0)),
    "a block twice": lambda m: m.model.layers.append(first(m)),
    "the table": lambda m: setattr(m.model.embed_tokens.weight, "data", m.model.embed_tokens.weight.flip(0)),
    "the scale": lambda m: m.model.embed_tokens.embed_scale.mul_(0.01),
    "the norm": lambda m: setattr(m.model, "norm", nn.Identity()),
    "the angles": lambda m: m.model.rotary_emb.full_attention_inv_freq.mul_(3),
    "the head": lambda m: setattr(m.lm_head, "bias", nn.Parameter(torch.linspace(0, 1, 99))),
    "the cap": lambda m: setattr(m.config, "final_logit_softcapping", 0.5),
}


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_around_the_blocks_is_seen(change):
    ours, stock = pair("gemma3_text", layer_types=["full_attention"] * 2, tie_word_embeddings=False)
    before = generate(ours, PADDED[1:])
    for model in (ours, stock):
        CHANGES[change](model)
    assert_same(ours, stock, ids=PADDED[1:], **({"count": 1} if change == "a block twice" else {}))
    assert models.distance(generate(ours, PADDED[1:], 1 if change == "a block twice" else 6)[-1], before[-1]) > 1e-3


@pytest.mark.parametrize("how", ["logits_processor", "stopping_criteria"])
def test_a_programs_own_callback_may_change_the_model_and_read_the_cache(how):
    def run(model):
        cache, lengths = DynamicCache(config=model.config), []

        def callback(ids, scores, **_):
            lengths.append(cache.get_seq_length())
            if len(lengths) == 3:
                first(model).mlp.register_forward_hook(halve)
            return scores if how == "logits_processor" else torch.zeros(len(ids), dtype=torch.bool)

        listed = LogitsProcessorList([lambda ids, scores: callback(ids, scores)])
        listed = listed if how == "logits_processor" else StoppingCriteriaList([callback])
        return generate(model, **{how: listed, CACHE: cache}), lengths

    (actual, lengths), (expected, stock_lengths) = map(run, pair())
    assert models.distance(actual, expected) < 2e-4
    assert lengths == stock_lengths


@pytest.mark.parametrize("hidden_states", [False, True])
def test_a_changed_expert_leaves_the_recurrent_state_as_it_was(hidden_states):
    def run(model):
        cache = filled(model, PADDED[:, :3])
        for expert in first(model).mlp.experts.children():
            expert.register_forward_hook(halve)
        return torch.cat([step(model, PADDED[:, 3:], cache, output_hidden_states=hidden_states) for _ in range(2)])

    assert models.distance(*map(run, pair("qwen3_5_moe_text"))) < 2e-4


def test_known_blocks_around_an_unknown_one_stay_fused(unfused):
    ours, stock = pair(num_hidden_layers=3)
    for model in (ours, stock):
        model.model.layers[1].mlp.act_fn = nn.Tanh()
    assert_same(ours, stock, count=5)
    assert unfused(ours) == 5


def test_an_id_outside_the_table_raises_as_stock_does():
    ours, _ = pair()
    with pytest.raises(IndexError):
        step(ours, torch.tensor([[99]]), filled(ours, PADDED[1:]))


def test_an_error_in_a_streamer_leaves_the_cache_whole():
    class Failing(transformers.generation.BaseStreamer):
        count = 0

        def put(self, value):
            self.count += 1
            if self.count == 4:
                raise KeyboardInterrupt

    ours, _ = pair()
    with pytest.raises(KeyboardInterrupt):
        generate(ours, streamer=Failing(), **{CACHE: (cache := DynamicCache(config=ours.config))})
    assert [layer.get_seq_length() for layer in cache.layers] == [6, 6]


def test_the_model_keeps_its_class():
    assert type(pair()[0]) is transformers.LlamaForCausalLM
