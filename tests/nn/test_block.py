"""Fused decoder blocks against the model's own code, and every way in which a call must leave them."""

import copy
import gc
import io
import pickle
import re
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from support import models, packing
from support.fusing import CACHE, EXPERTS, FAMILIES, PADDED, assert_same, filled, first, generate, halve, pair, step
from torch import nn
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

from hf_quant_plugin import FallbackWarning
from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.formats.scheme import QuantArgs
from hf_quant_plugin.kernels import native
from hf_quant_plugin.nn.block import FUSED, block_statuses
from hf_quant_plugin.nn.dense import accelerate_dense
from hf_quant_plugin.nn.quantized_cache import quantize_kv_cache


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family_is_fused_and_gives_the_same_logits(kind, unfused):
    ours, stock = pair(kind)
    assert set(block_statuses(ours)) == {FUSED}
    assert "\n        fused\n" in repr(ours)
    assert list(ours.state_dict()) == list(stock.state_dict())
    for ids in (PADDED, PADDED[1:]):
        assert_same(ours, stock, ids=ids)
    # Asking for the hidden states makes each block a call of its own.
    assert_same(ours, stock, output_hidden_states=True)
    assert unfused(ours) == 0


@pytest.mark.slow
@pytest.mark.parametrize("isa", native.instruction_sets())
@pytest.mark.parametrize("kind", ["gemma4_text/experts", "phi3", "qwen3_5_moe_text"])
def test_each_instruction_set_on_sizes_that_leave_remainders(kind, isa, monkeypatch):
    monkeypatch.setattr(native, "choose_isa", lambda: isa)
    sizes = {"hidden_size": 50, "intermediate_size": 70, "moe_intermediate_size": 21, "num_key_value_heads": 1}
    ours, stock = pair(kind, **sizes, num_attention_heads=5)
    assert block_statuses(ours) == [FUSED] * 2
    assert_same(ours, stock, ids=models.tokens(3, 23, vocabulary=99), count=3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "granitemoe", "qwen3_5_text", "gemma4_text/shared"])
def test_a_long_prompt_is_taken_in_parts(kind, unfused):
    ours, stock = pair(kind)
    ids = models.tokens(3, 201, vocabulary=99)
    assert models.distance(ours(ids, use_cache=False).logits, stock(ids).logits) < 2e-4
    assert unfused(ours) == 0


def test_each_layer_keeps_its_own_format():
    widths = {"q_proj": 2, "k_proj": 3, "v_proj": 3, "o_proj": 5, "gate_proj": 6, "up_proj": 8, "down_proj": 4}

    def scheme(name):
        return packing.int_scheme(widths[name.rpartition(".")[2]], 32, symmetric="v_proj" in name)

    ours, stock = pair(scheme=scheme, ignore=("lm_head", "re:.*1.self_attn.k_proj"))
    assert block_statuses(ours) == [FUSED] * 2
    assert_same(ours, stock, ids=models.tokens(1, 40, vocabulary=99))


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["W8A8", "NVFP4", "FP8"])
def test_activations_are_rounded_by_each_layers_own_scale(preset, unfused):
    ours, stock = pair(scheme=PRESETS[preset], num_hidden_layers=1)
    for model in (ours, stock):
        for name, tensor in model.model.layers[0].self_attn.v_proj.named_buffers():
            if name.startswith("input"):
                tensor.mul_(30)
    unrounded = copy.deepcopy(stock)
    for layer in packing.packed_layers(unrounded).values():
        layer.quantize_activations = False
    for length in (1, 30):
        ids = models.tokens(1, length, vocabulary=99)
        expected = stock(ids).logits
        # A last bit can tip a code over, so the measure is the effect of rounding itself.
        assert models.distance(ours(ids).logits, expected) < 0.3 * models.distance(unrounded(ids).logits, expected)
        assert unfused(ours) == 0


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "qwen3_5_text"])
def test_16_bit_models_are_as_close_to_float32_as_stock_is(kind, dtype, unfused):
    ours, stock = pair(kind, dtype=dtype)
    ids = models.tokens(4, 12, vocabulary=99)
    exact = copy.deepcopy(stock).float()(ids).logits

    def stepwise(model):
        cache = DynamicCache(config=model.config)
        return torch.cat([step(model, part, cache) for part in ids.split([6, 1, 1, 3, 1], 1)], 1)

    assert models.distance(stepwise(ours), exact) < 1.2 * models.distance(stepwise(stock), exact)
    assert unfused(ours) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "search"),
    [
        pytest.param("gemma3_text", {"num_beams": 3}, id="beams"),
        pytest.param("gemma3_text", {"cache_implementation": "static"}, id="static"),
        pytest.param("mixtral", {"cache_implementation": "static"}, id="static-experts"),
        pytest.param("qwen3_5_text", {"num_beams": 3}, id="beams-delta"),
        pytest.param("qwen3_5_text", {"cache_implementation": "static"}, id="static-delta"),
        pytest.param("gemma4_text/shared", {"cache_implementation": "static"}, id="static-shared"),
        pytest.param("gemma4_text/shared", {"use_cache": False}, id="no-cache-shared"),
        pytest.param("llama", {"use_cache": False}, id="no-cache"),
        pytest.param("gemma3_text", {"prompt_lookup_num_tokens": 2, "ids": torch.tensor([[5, 6, 7] * 4])}, id="lookup"),
        pytest.param("gemma3_text", {"count": 80, "ids": PADDED[:1]}, id="outgrown"),
    ],
)
def test_searches_and_caches(kind, search, unfused):
    ours, stock = pair(kind)
    assert_same(ours, stock, **search)
    assert unfused(ours) == 0


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt_oss"])
def test_the_cache_is_what_stock_leaves_and_its_branches_stay_apart(kind):
    ours, stock = pair(kind)
    ids, caches = models.tokens(1, 12, vocabulary=99), []
    for model in (ours, stock):
        caches.append(cache := DynamicCache(config=model.config))
        with torch.inference_mode():
            for part in ids.split([3, 1, 1, 1, 1, 5], 1)[:-1]:
                step(model, part, cache)
    for actual, expected in zip(*(cache.layers for cache in caches), strict=True):
        assert actual.get_seq_length() == expected.get_seq_length() == 7
        torch.testing.assert_close((actual.keys, actual.values), (expected.keys, expected.values), atol=1e-3, rtol=0)

    cache, shown = caches[0], caches[0].layers[0].keys
    before, shallow = shown.clone(), copy.copy(cache)
    shallow.layers = [copy.copy(layer) for layer in cache.layers]
    branches = [cache, shallow, copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))]
    for token, branch in enumerate(branches):
        step(ours, ids[:, 7 + token, None], branch)
    for token, branch in enumerate(branches):
        expected = stock(torch.cat([ids[:, :7], ids[:, 7 + token, None], ids[:, -1:]], 1)).logits[:, -1:]
        assert models.distance(step(ours, ids[:, -1:], branch), expected) < 2e-4
    assert torch.equal(shown, before)


@pytest.mark.parametrize("form", ["additive", "for each head", "hides everything"])
def test_a_mask_of_the_users_own(form):
    ours, stock = pair()
    seen = torch.tensor([True, False, True, False, True]).expand(2, 1, 1, 5)
    masks = {"additive": torch.linspace(-3, 1, 5).expand(2, 1, 1, 5), "hides everything": seen & False}
    mask = masks.get(form, torch.cat([seen, ~seen, seen, seen], 1))
    actual, expected = (step(m, PADDED[:, -1:], filled(m, PADDED), attention_mask=mask) for m in (ours, stock))
    assert models.distance(actual, expected) < 2e-4


class HalvingLayer(DynamicLayer):
    def update(self, keys, values, *args, **kwargs):
        return super().update(keys, values / 2, *args, **kwargs)


class HalvingCache(DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        return super().update(keys, values / 2, *args, **kwargs)


@pytest.mark.parametrize("form", ["cache", "layer", "method"])
def test_another_cache_gets_its_own_update(form, unfused):
    def make():
        cache = HalvingCache() if form == "cache" else DynamicCache()
        cache.layers = [HalvingLayer() if form == "layer" else DynamicLayer() for _ in range(2)]
        if form == "method":
            for layer in cache.layers:
                layer.update = lambda k, v, *_, layer=layer, **__: DynamicLayer.update(layer, k, v / 2)
        return cache

    ours, stock = pair()
    assert models.distance(generate(ours, **{CACHE: make()}), generate(stock, **{CACHE: make()})) < 2e-4
    assert unfused(ours) == 12


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", ["self_attn", "self_attn.v_proj", "input_layernorm", "mlp", "mlp.experts.act_fn", "mlp.experts.3.up_proj"]
)
def test_a_hook_on_a_child_runs_for_as_long_as_it_is_there(path, unfused):
    ours, stock = pair("qwen3_moe" if "experts" in path else "llama")
    before = generate(ours)
    handles = [model.model.layers[1].get_submodule(path).register_forward_hook(halve) for model in (ours, stock)]
    assert_same(ours, stock)
    assert models.distance(generate(ours), before) > 1e-3
    assert block_statuses(ours) == [FUSED, "a hook sees its children"]
    handles[0].remove()
    assert unfused(ours) > 0
    assert torch.equal(generate(ours), before)
    assert unfused(ours) == 0


def test_a_global_hook_sees_every_module():
    ours, _ = pair()
    seen = set()
    with nn.modules.module.register_module_forward_pre_hook(lambda module, args: seen.add(module)):
        generate(ours)
    assert seen >= set(ours.model.layers[0].modules())


def test_hidden_states_are_served_and_router_logits_fall_back_only_when_asked_for(unfused):
    ours, stock = pair("mixtral")
    for name, unfused_blocks in (("hidden_states", 0), ("router_logits", 2), ("hidden_states", 0)):
        actual, expected = (getattr(model(PADDED, **{f"output_{name}": True}), name) for model in (ours, stock))
        assert models.distance(torch.stack(actual), torch.stack(expected)) < 2e-4
        assert unfused(ours) == unfused_blocks
    for model in (ours, stock):
        model.config.output_router_logits = True
    assert len(ours.model(PADDED).router_logits) == 2
    for model in (ours, stock):
        model.set_attn_implementation("eager")
    actual, expected = (torch.stack(model(PADDED, output_attentions=True).attentions) for model in (ours, stock))
    assert models.distance(actual, expected) < 2e-4


def other_layer(model, path):
    first(model).set_submodule(path, model.model.layers[1].get_submodule(path))


def new_scales(model, path):
    scale = first(model).get_submodule(path).weight_scale
    scale.data = 2 * scale


CHANGES = {
    "a child": lambda m: other_layer(m, "self_attn.v_proj"),
    "an expert's layer": lambda m: other_layer(m, "mlp.experts.2.down_proj"),
    "data": lambda m: new_scales(m, "self_attn.o_proj"),
    "an expert's data": lambda m: new_scales(m, "mlp.experts.2.down_proj"),
    "a norm in place": lambda m: first(m).input_layernorm.weight.mul_(2),
    "a bias": lambda m: setattr(first(m).self_attn.o_proj, "bias", nn.Parameter(torch.ones(64))),
    "the scale": lambda m: setattr(first(m).self_attn, "scaling", 2.0),
    "a norm": lambda m: setattr(first(m), "input_layernorm", first(m).post_attention_layernorm),
    "epsilon": lambda m: setattr(first(m).post_attention_layernorm, "variance_epsilon", 1.0),
    "the number of experts": lambda m: setattr(first(m).mlp.gate, "top_k", 3),
    "a forward": lambda m: setattr(first(m).mlp, "forward", torch.tanh),
    "a class": lambda m: setattr(first(m).input_layernorm, "__class__", nn.Identity),
    "a parametrization": lambda m: nn.utils.parametrize.register_parametrization(
        first(m).mlp.gate, "weight", nn.ReLU()
    ),
    "a rounded cache": lambda m: quantize_kv_cache(
        first(m).self_attn, QuantArgs(), {"k_scale": torch.ones(1), "v_scale": torch.ones(1)}
    ),
}
CHANGES_OF_A_MIXTURE = ("an expert's layer", "an expert's data", "the number of experts", "a parametrization")


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_tokens_is_seen(change):
    def next_logits(model, act):
        cache = filled(model, PADDED[:, :3])
        act(model)
        return torch.cat([step(model, PADDED[:, 3:], cache) for _ in range(2)])

    ours, stock = pair("qwen3_moe" if change in CHANGES_OF_A_MIXTURE else "llama", attention_bias=False)
    unchanged = next_logits(stock, lambda _: None)
    fused, expected = (next_logits(model, CHANGES[change]) for model in (ours, stock))
    assert models.distance(fused, expected) < 2e-4
    assert models.distance(unchanged, expected) > 1e-3


def test_a_setting_of_the_block_itself_is_seen():
    ours, stock = pair("granite")
    first(ours).residual_multiplier = first(stock).residual_multiplier = 3.0
    assert_same(ours, stock)


def test_memory_that_moves_is_followed(unfused):
    ours, stock = pair("mixtral")
    for tensor in (*ours.parameters(), *ours.buffers()):
        tensor.share_memory_()
    assert_same(ours, stock)
    assert unfused(ours) == 0


@pytest.mark.slow
@pytest.mark.parametrize("patch", ["class", "helper", "sdpa"])
def test_patched_code_is_run(patch, monkeypatch):
    ours, stock = pair()
    before, sdpa = generate(ours), ALL_ATTENTION_FUNCTIONS["sdpa"]
    if patch == "class":
        monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: x)
    elif patch == "helper":
        monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x)
    else:
        monkeypatch.setitem(
            type(ALL_ATTENTION_FUNCTIONS)._global_mapping, "sdpa", lambda *a, **k: halve(0, 0, sdpa(*a, **k))
        )
    assert_same(ours, stock)
    assert models.distance(generate(ours), before) > 1e-3
    assert FUSED not in block_statuses(ours)


def _rounding(update):
    return lambda self, keys, values, *args, **kwargs: update(self, keys.round(), values.round(), *args, **kwargs)


def _scaling(function):
    return lambda *args, **kwargs: 1.5 * function(*args, **kwargs)


def _late_scaling(rotate):
    """It agrees with the original on the three tokens of the check."""
    return lambda query, key, *args: rotate(query * (3 if query.shape[2] > 3 else 1), key, *args)


@pytest.mark.slow
@pytest.mark.parametrize("fuse_blocks", [True, False])
@pytest.mark.parametrize(
    ("owner", "name", "change"),
    [
        (DynamicCache, "update", _rounding),
        (DynamicLayer, "update", _rounding),
        (modeling_llama.LlamaRMSNorm, "forward", _scaling),
        (nn.Linear, "forward", _scaling),
        (nn.Embedding, "forward", _scaling),
        (modeling_llama, "create_causal_mask", lambda _: lambda **_: None),
        (nn.functional, "scaled_dot_product_attention", _scaling),
        (modeling_llama, "apply_rotary_pos_emb", _late_scaling),
    ],
)
def test_a_patched_class_or_function_is_run(owner, name, change, fuse_blocks, monkeypatch):
    ours, stock = pair()
    accelerate_dense(ours, "auto", fuse_blocks)
    before = generate(ours)
    monkeypatch.setattr(owner, name, change(getattr(owner, name)))
    assert_same(ours, stock)
    assert models.distance(generate(ours), before) > 1e-3


def test_a_patched_method_of_a_norm_is_run(monkeypatch):
    ours, stock = pair("gemma3_text")
    before, norm = generate(ours), type(first(stock).input_layernorm)
    monkeypatch.setattr(norm, "_norm", _scaling(norm._norm))
    assert_same(ours, stock)
    assert models.distance(generate(ours), before) > 1e-3


def test_a_weight_that_is_cut_in_place_is_followed():
    ours, stock = pair("qwen3_moe", num_experts_per_tok=2)
    for model in (ours, stock):
        router = first(model).mlp.gate
        router.weight.data = router.weight.data[:3]
    assert_same(ours, stock)


def test_a_new_activation_function_of_the_experts_is_used():
    ours, _ = pair("qwen3_moe")
    dense = copy.deepcopy(ours).dequantize()
    for model in (ours, dense):
        first(model).mlp.experts.act_fn = nn.Tanh()
    assert_same(ours, dense)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_saved_cache_holds_no_memory_that_was_never_written(kind):
    ours, _ = pair(kind)
    torch.use_deterministic_algorithms(True)  # torch then fills new memory with NaN
    try:
        step(ours, PADDED[1:, :1], cache := filled(ours, PADDED[1:]))
    finally:
        torch.use_deterministic_algorithms(False)
    torch.save([(layer.keys, layer.values) for layer in cache.layers], file := io.BytesIO())
    saved = [states for layer in torch.load(io.BytesIO(file.getvalue())) for states in layer]
    assert all(torch.empty(0).set_(states.untyped_storage()).isfinite().all() for states in saved)


@pytest.mark.parametrize("function", ["plan_block", "run_block", "plan_decoder", "run_decoder"])
def test_a_fault_in_the_fused_path_warns_once_and_the_original_runs(function, monkeypatch):
    def fail(*_):
        raise TypeError(f"a fault in {function}")

    ours, stock = pair()
    ours = copy.deepcopy(ours)
    monkeypatch.setattr(native.extension, function, fail)
    with pytest.warns(FallbackWarning, match=f"a fault in {function}") as caught:
        assert_same(ours, stock)
    assert len(caught) == 1


def test_gradients_dropout_and_autocast_run_the_original(unfused):
    ours, stock = pair(attention_dropout=0.5)
    with torch.enable_grad():
        for model in (ours, stock):
            model(PADDED, labels=PADDED).loss.backward()
    assert all(
        torch.equal(a.grad, b.grad)
        for a, b in zip(ours.parameters(), stock.parameters(), strict=True)
        if a.requires_grad
    )
    with torch.autocast("cpu"):
        assert torch.equal(ours(PADDED).logits, stock(PADDED).logits)
    assert not torch.equal(ours.train()(PADDED).logits, ours(PADDED).logits)
    assert unfused(ours) == 4 * 2
    assert block_statuses(ours.eval()) == [FUSED] * 2


def test_an_unknown_argument_reaches_the_attention(unfused):
    ours, stock = pair()
    x, angles = torch.randn(1, 4, 64), tuple(torch.randn(2, 1, 4, 16))
    for arguments, is_fused in (({"is_causal": False}, False), ({"output_attentions": False}, True)):
        actual, expected = (first(model)(x, None, position_embeddings=angles, **arguments) for model in (ours, stock))
        assert models.distance(actual, expected) < 2e-4
        assert unfused(ours) == (0 if is_fused else 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("helium", {}, "something else"),  # an interleaved rotation
        ("ministral3", {}, "something else"),  # it scales the queries far into a text
        ("smollm3", {"no_rope_layers": [0, 0]}, "something else"),
        (
            "olmoe",
            EXPERTS | {"clip_qkv": 8.0, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64},
            "else",
        ),
        ("olmoe", EXPERTS, "another width"),
        ("llama", {"hidden_act": "gelu"}, "activation"),
        ("llama", {"head_dim": 24}, "multiple of 16"),
        ("cohere", {}, "unknown norm"),
        ("gemma2", {}, "sdpa|something else"),
        ("glm4", {}, "also has post_self_attn_layernorm"),
    ],
)
def test_a_block_that_differs_is_left_alone_and_says_why(kind, options, reason):
    with warnings.catch_warnings(action="error", category=FallbackWarning):
        ours, stock = pair(kind, **options)
    status = block_statuses(ours)[0]
    assert re.search(reason, status)
    assert "not fused: " in repr(ours)
    assert_same(ours, stock)


@pytest.mark.slow
@pytest.mark.parametrize(("wrong", "fused"), [({0}, True), ({0, 1}, False), ({0, 2}, False)])
def test_a_difference_on_one_input_of_three_is_taken_for_a_tie(wrong, fused, monkeypatch):
    prompts, real = [], nn.functional.silu

    def silu(x, inplace=False):
        if x.dim() < 3 or x.shape[1] == 1:
            return real(x)
        prompts.append(x.tolist())
        return real(x) * (2 if prompts.index(x.tolist()) in wrong else 1)

    monkeypatch.setattr(nn.functional, "silu", silu)
    (status,) = block_statuses(pair(num_hidden_layers=1)[0])
    assert status == FUSED if fused else "something else" in status


@pytest.mark.slow
def test_the_check_runs_once_and_leaves_no_trace():
    ours = copy.deepcopy(pair("qwen2_moe", PRESETS["W8A8"])[0])  # A copy has not been checked.
    state, noise = copy.deepcopy(ours.state_dict()), torch.get_rng_state()
    # Only the check runs the attention of a model whose blocks are fused.
    with mock.patch.object(nn.Module, "__call__", autospec=True, side_effect=nn.Module.__call__) as call:
        before = generate(ours)
        assert any(type(made.args[0]) is type(first(ours).self_attn) for made in call.call_args_list)
        call.reset_mock()
        assert torch.equal(generate(ours), before)
        assert not any(type(made.args[0]) is type(first(ours).self_attn) for made in call.call_args_list)
    assert all(torch.equal(tensor.float(), ours.state_dict()[name].float()) for name, tensor in state.items())
    assert torch.equal(noise, torch.get_rng_state())


@pytest.mark.slow
def test_copies_are_fused_and_independent(unfused):
    ours, _ = pair("granitemoe")
    before = generate(ours)
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert torch.equal(generate(twin), before)
        assert unfused(twin) == 0
        first(twin).self_attn.o_proj.weight_scale.zero_()
        assert not torch.equal(generate(twin), before)
    assert torch.equal(generate(ours), before)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_python_threads_share_a_model_and_the_number_of_threads_changes_nothing(kind):
    ours, _ = pair(kind, hidden_size=256, intermediate_size=512, moe_intermediate_size=128)
    prompts = [models.tokens(1 + seed % 2, 3 + 9 * seed, seed, 99) for seed in range(4)]
    threads, fresh = torch.get_num_threads(), copy.deepcopy(ours)
    expected = [generate(ours, ids) for ids in prompts]

    def call(ids):
        torch.set_num_threads(3)
        return generate(fresh, ids)

    try:
        with ThreadPoolExecutor(4) as callers:
            assert max(map(models.distance, callers.map(call, prompts), expected)) < 1e-4
    finally:
        torch.set_num_threads(threads)


@pytest.mark.slow
def test_nothing_keeps_old_weights_alive():
    ours, _ = pair("mixtral")
    norm = weakref.ref(first(ours).input_layernorm.weight.untyped_storage())
    generate(ours)
    ours.bfloat16()
    assert norm() is None
    generate(ours)
    packed = weakref.ref(first(ours).self_attn.q_proj)
    ours.dequantize()
    gc.collect()
    assert packed() is None
    assert "fused" not in repr(ours)
    ours, _ = pair("mixtral")
    generate(ours)
    packed = weakref.ref(first(ours).mlp.experts[0].up_proj)
    del ours.model.layers[0]
    assert packed() is None


def test_a_subclass_of_the_block_runs_the_original():
    ours, stock = pair()
    first(ours).__class__ = type("Sharded", (type(first(ours)),), {})
    assert_same(ours.float(), stock)
    assert "not fused" in repr(first(ours))


def test_fusing_changes_no_code_of_other_models():
    def shared_code():
        return ALL_ATTENTION_FUNCTIONS["sdpa"], dict(vars(modeling_llama)), modeling_llama.LlamaDecoderLayer.forward

    before = shared_code()
    generate(pair()[0])
    assert shared_code() == before


def test_it_can_be_turned_off(unfused):
    model = packing.pack(models.tiny(), backend="auto", fuse_blocks=False)
    model(PADDED)
    assert unfused(model) == len(model.model.layers)
    assert not block_statuses(model)
    assert "fused" not in repr(model)
    dense = models.tiny()
    assert all(type(m) is type(dense.get_submodule(n)) for n, m in model.named_modules() if "_proj" not in n)


def test_routing_can_be_recorded_through_topk(monkeypatch):
    model = models.tiny("mixtral")
    packing.pack(model, packing.int_scheme(), backend="auto")
    expected, stock, seen = models.logits(model), torch.topk, []
    with monkeypatch.context() as patch:
        patch.setattr(torch, "topk", lambda *args, **kwargs: seen.append(1) or stock(*args, **kwargs))
        assert models.distance(models.logits(model), expected) < 1e-3
        assert len(seen) == 2
    assert block_statuses(model) == ["fused"] * 2
