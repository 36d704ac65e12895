"""The head, norms, attention and the cache against stock transformers, in blocks that are not fused."""

import copy
import pickle

import pytest
import torch
import transformers
from support.kernel_cases import attention_case, error, prompt_case, random_input
from torch import nn
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from hf_quant_plugin.kernels import c_dense, native
from hf_quant_plugin.nn.block import set_fused
from hf_quant_plugin.nn.dense import accelerate_dense
from hf_quant_plugin.nn.linear import is_packable

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
SIZES = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2, "pad_token_id": 0}


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(params=native.instruction_sets())
def isa(request, monkeypatch):
    monkeypatch.setattr(native, "choose_isa", lambda: request.param)


@pytest.fixture
def calls(monkeypatch):
    """The names of the C functions that have been called."""
    seen = set()
    for name in ("linear", "normalize"):
        real = getattr(native.extension, name)
        monkeypatch.setattr(native.extension, name, lambda *a, name=name, real=real: (seen.add(name), real(*a)))
    return seen


def tolerance(dtype):
    return 1e-5 + torch.finfo(dtype).eps / 2


def pair(kind="llama", dtype=torch.float32, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **options)
    stock = transformers.AutoModelForCausalLM.from_config(config).eval().to(dtype)
    ours = copy.deepcopy(stock)
    accelerate_dense(ours, "auto")
    for block in ours.model.layers:
        set_fused(block, False)
    return ours, stock


@pytest.mark.parametrize("dtype", DTYPES)
def test_linear(isa, dtype):
    for rows, columns in [(1, 1), (70, 37), (33, 320)]:
        weight, bias = random_input(rows, columns, dtype, seed=1), torch.linspace(1, 2, rows, dtype=dtype)
        for tokens in (1, 7, 30) if c_dense.is_slow_in_torch(dtype) else (1, 7):
            x = random_input(tokens, columns, dtype)
            assert error(c_dense.linear(x, weight, bias), x.double() @ weight.double().T + bias) < tolerance(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("length", "head_dim", "masked"), [(1, 16, False), (37, 80, True), (300, 128, False)])
def test_attention(isa, dtype, length, head_dim, masked):
    query, key, value, mask, expected = attention_case(3, 6, 2, length, head_dim, dtype, masked)
    roomy = torch.cat([key, key], 2)[:, :, :length]
    assert error(c_dense.attend(query, roomy, value, mask, None).transpose(1, 2), expected) < tolerance(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("length", "head_dim"), [(2, 16), (31, 80), (64, 64), (131, 128)])
def test_attention_of_a_prompt(isa, dtype, length, head_dim):
    query, key, value, expected = prompt_case(2, 6, 2, length, head_dim, dtype)
    roomy = torch.cat([key, key * torch.nan], 2)[:, :, :length]
    assert error(c_dense.attend(query.transpose(1, 2), roomy, value, None, None), expected) < tolerance(dtype)


def test_attention_to_nothing_is_zero_and_other_shapes_are_left_to_torch():
    query, key, value, mask, _ = attention_case(1, 2, 2, 5, 16, torch.float32, True)
    assert c_dense.attend(query, key, value, mask & False, None).eq(0).all()
    assert c_dense.attend(query, key, value, mask.float(), None) is None
    assert c_dense.attend(query.expand(1, 2, 3, 16), key, value, None, None) is None
    assert c_dense.attend(query, key, value[..., :8], None, None) is None
    assert c_dense.attend(query, key.mT.contiguous().mT, value, None, None) is None


class EarlyRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return nn.functional.rms_norm(x * self.weight, self.weight.shape, eps=self.variance_epsilon)


class LateEpsilonRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


class CentredRMSNorm(CohereLayerNorm):
    pass


@pytest.mark.parametrize("kind", [LlamaRMSNorm, GemmaRMSNorm, EarlyRMSNorm, LateEpsilonRMSNorm, CentredRMSNorm])
def test_only_norms_that_agree_are_replaced(kind, calls):
    norm, x = kind(77), random_input(5, 77)
    accelerate_dense(norm, "auto")
    norm.weight.copy_(torch.linspace(-1, 2, 77))
    calls.clear()
    assert error(norm(x), kind.forward(norm, x)) < 1e-5
    assert bool(calls) == (kind in (LlamaRMSNorm, GemmaRMSNorm))


@pytest.mark.parametrize(
    ("kind", "options", "search"),
    [
        ("llama", {}, {}),
        ("llama", {}, {"num_beams": 2}),
        ("qwen3", {}, {"cache_implementation": "static"}),
        ("gemma3_text", {"sliding_window": 6}, {}),
    ],
)
def test_generation_matches_stock(kind, options, search, calls):
    ours, stock = pair(kind, **options)
    ids = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]])
    how = {"attention_mask": ids > 0, "min_new_tokens": 7, "max_new_tokens": 7, "do_sample": False, **search}
    how |= {"output_logits": True, "return_dict_in_generate": True}
    calls.clear()
    expected = stock.generate(ids, **how)
    assert not calls
    actual = ours.generate(ids, **how)
    assert calls == {"linear", "normalize"}
    assert torch.equal(actual.sequences, expected.sequences)
    assert error(torch.stack(actual.logits), torch.stack(expected.logits)) < 1e-4


def test_bfloat16_is_as_close_to_float32_as_stock_is():
    ours, stock = pair(dtype=torch.bfloat16)
    ids = torch.arange(1, 41)[None]
    exact = copy.deepcopy(stock).float()(ids).logits
    assert (ours(ids).logits - exact).norm() < 1.2 * (stock(ids).logits - exact).norm()


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_the_cache_grows_in_place_and_branches_stay_apart():
    ours, stock = pair()
    ids = torch.arange(1, 91)[None]
    with torch.inference_mode():
        cache = ours(ids[:, :3]).past_key_values
        ours(ids[:, 3:4], past_key_values=cache)
    address = cache.layers[0].keys.data_ptr()
    ours(ids[:, 4:5], past_key_values=cache)
    assert cache.layers[0].keys.data_ptr() == address
    assert "update" not in vars(cache.layers[0])

    shallow = copy.copy(cache)
    shallow.layers = [copy.copy(layer) for layer in cache.layers]
    branches = [cache, shallow, copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))]
    for token, branch in enumerate(branches):
        ours(ids[:, 10 + token, None], past_key_values=branch)
    for token, branch in enumerate(branches):
        expected = stock(torch.cat([ids[:, :5], ids[:, 10 + token, None], ids], 1)).logits[:, -90:]
        assert error(ours(ids, past_key_values=branch).logits, expected) < 1e-4

    shown = cache.layers[0].keys
    before = shown.clone()
    cache.crop(-2)
    ours(ids[:, :1], past_key_values=cache)
    assert torch.equal(shown, before)


def test_gradients_are_those_of_stock():
    ids = torch.arange(1, 9)[None]
    models = pair()
    for model in models:
        with torch.enable_grad():
            model(ids, labels=ids).loss.backward()
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(*(model.parameters() for model in models), strict=True))


@pytest.mark.slow
def test_it_survives_copies_and_compilation_and_can_be_undone(calls):
    ours, stock = pair()
    ids = torch.arange(1, 9)[None]
    expected = stock(ids).logits
    assert repr(ours) == repr(stock)
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert is_packable(ours.lm_head)
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        calls.clear()
        assert error(twin(ids).logits, expected) < 1e-4
        assert calls
    assert error(torch.compile(ours, backend="eager", fullgraph=True)(ids).logits, expected) < 1e-4
    accelerate_dense(ours, "auto")
    accelerate_dense(ours, "reference")
    calls.clear()
    assert torch.equal(ours(ids).logits, expected)
    assert not calls
    assert type(ours.lm_head) is nn.Linear
    assert not ours._forward_hooks
    assert not ours._forward_pre_hooks
