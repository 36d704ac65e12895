"""Packed models as one graph, which is what lets `generate` replay them as CUDA graphs."""

import pytest
import torch
from support import models, packing
from support.models import IDS, distance
from transformers import CompileConfig

from hf_quant_plugin.nn import ops
from hf_quant_plugin.nn.experts import SplitExperts

pytestmark = pytest.mark.slow


@pytest.fixture
def graphs():
    """A backend that keeps the names of the operators in each graph."""

    def backend(graph, inputs, **options):
        backend.seen.append([str(node.target) for node in graph.graph.nodes])
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    backend.seen = []
    torch.compiler.reset()
    with torch.no_grad():
        yield backend


def packed(name, scheme=None):
    # The cache of a sliding window counts in Python, for which transformers compiles twice.
    changes = {"layer_types": ["full_attention"]} if name == "gpt_oss" else {}
    model = models.tiny(name, models.NARROW, num_hidden_layers=1, **changes)
    return packing.pack(model, scheme, ignore=("lm_head", "re:.*router"), backend="auto")


def experts_of(model):
    return next(module for module in model.modules() if isinstance(module, SplitExperts))


@pytest.mark.parametrize(("name", "linears", "grouped"), [("llama", 7, 0), ("gpt_oss", 4, 3)])
def test_generation_with_a_static_cache_is_one_graph(graphs, name, linears, grouped):
    model, options = packed(name), {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
    config = CompileConfig(fullgraph=True, backend=graphs, mode=None)
    config._compile_all_devices = True
    found = model.generate(IDS, cache_implementation="static", compile_config=config, **options)
    assert torch.equal(found, model.generate(IDS, **options))
    assert [(g.count("hf_quant.linear"), g.count("hf_quant.experts")) for g in graphs.seen] == [(linears, grouped)]


@pytest.mark.parametrize(
    ("name", "obstacle"), [("gpt_oss", None), ("llama4", None), ("mixtral", "hook"), ("llama4", "mixed")]
)
def test_experts_are_grouped_unless_something_needs_their_calls(graphs, name, obstacle):
    odd_bits = 3 if obstacle == "mixed" else 4
    experts = experts_of(packed(name, lambda path: packing.int_scheme(odd_bits if ".1." in path else 4)))
    if obstacle == "hook":
        experts[0].down_proj.register_forward_hook(lambda _, inputs, output: 2 * output)
    x = torch.randn(8, 32, generator=torch.Generator().manual_seed(0))
    routed = x[:3], torch.tensor([[3, 0], [4, 1], [0, 3]]), x[:3, :2]
    arguments = [x * (x[:, :1] > 0)] if name == "llama4" else routed
    assert distance(torch.compile(experts, backend=graphs, fullgraph=True)(*arguments), experts(*arguments)) < 1e-4
    assert ("hf_quant.experts" in graphs.seen[0]) == (obstacle is None)


def test_experts_without_a_grouped_kernel_never_read_the_choice_from_a_gpu(monkeypatch):
    layers = [expert.up_proj for expert in experts_of(packed("gpt_oss"))]
    x, chosen = torch.randn(3, 32), torch.tensor([[3, 0], [4, 1], [0, 3]])
    operands = [layer.bias.data for layer in layers], [t for layer in layers for t in layer.buffers()]
    rows = [layers[e](x[t]) if e < 4 else torch.zeros(64) for t, row in enumerate(chosen.tolist()) for e in row]

    class OnGpu(torch.Tensor):
        is_cpu = False

    monkeypatch.setattr(torch.Tensor, "tolist", None)
    found = ops._experts(x.as_subclass(OnGpu), chosen, *operands, layers[0]._description, 64)
    assert distance(found, torch.stack(rows)) < 1e-3
