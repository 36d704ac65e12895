"""The statistics that Realign gets, against its formulas computed with plain hooks on two-block models.

Layers are quantized in call order, so a layer's inputs in the finished model are those that calibration saw.
"""

import copy
from contextlib import ExitStack

import pytest
import torch
import transformers as tf
from support import models

from hf_quant_plugin import quantize
from hf_quant_plugin.make.algorithms.realign import Realign
from hf_quant_plugin.make.calibration.engine.residuals import Residual, find_residuals
from hf_quant_plugin.make.sequential.replay import Replay
from hf_quant_plugin.nn.experts import split_experts

pytestmark = pytest.mark.filterwarnings("ignore::hf_quant_plugin.FallbackWarning")
IDS = models.tokens(4, 64)
#: Granite multiplies what a branch adds to the residual stream by this.
GAIN = 0.5
#: Each layer that writes to the residual stream, and the module whose input is the stream before it.
ANCHORS = {"self_attn.o_proj": "input_layernorm", "mlp.down_proj": "post_attention_layernorm"}


def granite():
    """k_proj and v_proj are narrow, so that alone they sum their drift through the weights."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 1}
    config = tf.GraniteConfig(
        vocab_size=models.IMAGE_TOKEN + 1, num_hidden_layers=2, residual_multiplier=GAIN, initializer_range=0.1, **sizes
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return tf.GraniteForCausalLM(config).eval()


def calibrate(dense, monkeypatch, **settings):
    """The quantized copy, and the Hessian and drift that Realign got for each layer's name."""
    model, got, solve = copy.deepcopy(dense), {}, Realign.quantize
    split_experts(dense)
    weights = {name: m.weight for name, m in dense.named_modules() if isinstance(m, torch.nn.Linear)}

    def spy(self, layers):
        for weight, first in zip(layers.weights, layers.first_rows, strict=True):
            (name,) = (name for name, known in weights.items() if torch.equal(known, weight))
            got[name] = layers.statistics.hessian.clone(), layers.statistics.drift.of_rows(weight, first).clone()
        return solve(self, layers)

    monkeypatch.setattr(Realign, "quantize", spy)
    recipe = {"RealignModifier": {"scheme": "W3A16", "ignore": "lm_head", "equalize": False, **settings}}
    quantize(model, recipe, dataset=IDS, backend="reference", progress=False)
    return model, got


def arguments(model):
    """The positional arguments of every module's call, with the first as `[tokens, K]`."""
    seen = {}
    with ExitStack() as stack:
        for name, module in model.named_modules():
            stack.enter_context(module.register_forward_pre_hook(lambda _, args, n=name: seen.update({n: args})))
        models.logits(model, {"input_ids": IDS})
    return {name: (args[0].flatten(0, -2), *args[1:]) for name, args in seen.items() if args and args[0].dim() > 1}


def assert_statistics(got, z, gap, factors):
    hessian, drift = got
    assert models.distance(hessian, (factors * z).T @ (factors * z)) < 1e-3
    assert models.distance(drift, (factors**2 * gap).T @ z) < 1e-2


def token_factors(z, weight, stream):
    """A row's first token counts `length / 16` times, and every token by one over the stream's mean square after it."""
    factors = torch.ones(IDS.shape)
    factors[:, 0] = (IDS.shape[1] / 16) ** 0.5
    if stream is None:
        return factors.view(-1, 1)
    # The layer's output is taken as uncorrelated with the stream, unless it is huge.
    added = GAIN**2 * (z.square() @ weight.square().T).mean(1)
    exact = (stream + GAIN * z @ weight.T).square().mean(1)
    size = torch.where(added > 4 * added.median(), exact, stream.square().mean(1) + added)
    return factors.view(-1, 1) / size.sqrt()[:, None]


@pytest.mark.parametrize("weigh_tokens", [False, True])
@pytest.mark.parametrize("targets", ["Linear", "re:.*(k|o|up|down)_proj"])
def test_drift_and_hessian_are_the_formulas(monkeypatch, targets, weigh_tokens):
    dense = granite()
    model, got = calibrate(dense, monkeypatch, targets=targets, weigh_tokens=weigh_tokens)
    in_dense, in_quantized = arguments(dense), arguments(model)
    assert len(got) == (14 if targets == "Linear" else 8)
    for name, found in got.items():
        block, leaf = name[: len("model.layers.0.")], name[len("model.layers.0.") :]
        x, z, weight = in_dense[name][0], in_quantized[name][0], dense.get_submodule(name).weight.detach()
        gap, stream = (x - z) @ weight.T, None
        if leaf in ANCHORS:
            stream = in_quantized[block + ANCHORS[leaf]][0]
            gap += (in_dense[block + ANCHORS[leaf]][0] - stream) / GAIN
        if block.endswith("0.") and leaf[-6] in "qkv":  # nothing before them is quantized
            assert found[1].norm() < 1e-5 * (weight @ found[0]).norm()
        else:
            assert_statistics(found, z, gap, token_factors(z, weight, stream) if weigh_tokens else 1)


def test_layers_of_different_grids_share_their_statistics(monkeypatch):
    dense = granite()
    groups = {"wide": ("re:.*(q|gate)_proj", 5), "narrow": ("re:.*(k|v|up)_proj", 3)}
    groups = {
        key: {"targets": [names], "weights": {"num_bits": bits, "group_size": 32}}
        for key, (names, bits) in groups.items()
    }
    model, got = calibrate(dense, monkeypatch, scheme=None, config_groups=groups, weigh_tokens=False)
    in_dense, in_quantized = arguments(dense), arguments(model)
    assert len(got) == 10
    for name in (name for name in got if name.startswith("model.layers.1.")):
        x, z, weight = in_dense[name][0], in_quantized[name][0], dense.get_submodule(name).weight.detach()
        assert_statistics(got[name], z, (x - z) @ weight.T, 1)


def test_experts_get_the_dense_models_routing(monkeypatch):
    dense = models.tiny("qwen3_moe", initializer_range=0.1)
    model, got = calibrate(dense, monkeypatch, weigh_tokens=False)
    in_dense, unshared = arguments(dense), arguments(model)
    for block in range(2):
        name = f"model.layers.{block}.mlp.experts"
        assert not torch.equal(unshared[name][1].sort().values, in_dense[name][1].sort().values)
        model.get_submodule(name).register_forward_pre_hook(lambda _, args, n=name: (args[0], *in_dense[n][1:]))
    in_quantized = arguments(model)
    experts = [name for name in got if ".experts." in name]
    assert len(experts) == 2 * 4 * 3
    for name in experts:
        x, z, weight = in_dense[name][0], in_quantized[name][0], dense.get_submodule(name).weight.detach()
        assert_statistics(got[name], z, (x - z) @ weight.T, 1)


@pytest.mark.parametrize(
    ("build", "gain"),
    [(granite, GAIN), (models.tiny, 1.0), (lambda: models.tiny("gemma3"), None)],
    ids=["granite", "llama", "gemma3"],
)
def test_residual_links_have_the_right_anchor_and_gain(build, gain):
    """Gemma 3 has a norm between each branch and the stream, so none of its layers writes to it."""
    model, calls = build(), []
    block = model.model.layers[1]
    with block.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True):
        models.logits(model, {"input_ids": IDS, "use_cache": False})
    with torch.no_grad():
        found = find_residuals(
            Replay(block, *calls[0], {}), {m for m in block.modules() if isinstance(m, torch.nn.Linear)}
        )
    links = {block.self_attn.o_proj: block, block.mlp.down_proj: block.post_attention_layernorm} if gain else {}
    assert found == {layer: Residual(anchor, gain) for layer, anchor in links.items()}
