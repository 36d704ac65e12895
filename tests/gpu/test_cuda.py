"""Loading, running and quantizing on a GPU, against the same on the CPU."""

import copy

import pytest
import torch
from support import models
from support.accelerator import DEVICE, kernels, load, needs_cuda, on_hardware, sampled
from support.runs import recipe, smoothed
from torch._dynamo.utils import counters
from transformers import CompileConfig

from hf_quant_plugin import quantize
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.kernels.devices import device_for
from hf_quant_plugin.make.oneshot import streamed
from hf_quant_plugin.make.options import Options
from hf_quant_plugin.nn.graphs import use_graphs

pytestmark = [
    needs_cuda,
    pytest.mark.filterwarnings("ignore::hf_quant_plugin.FallbackWarning"),
    pytest.mark.filterwarnings("error:.*(slow torch reference|slower|without a CUDA graph|one by one)"),
]

FIRST = f"{DEVICE}:0"
CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor"}
RECIPES = {
    **{
        name: name
        for name in ("W4A16", "W4A16_ASYM", "W8A8", "NVFP4", "MXFP4", "MXFP8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK")
    },
    "nearest": recipe(),
    "awq": recipe("AWQModifier", "W8A16"),
    "teq": recipe("TEQModifier", "W8A16", steps=4),
    "smoothquant": smoothed(recipe("GPTQModifier", "W8A8")),
    "actorder": recipe("GPTQModifier", "W4A16", actorder="group"),
    "kv_cache": recipe(kv_cache_scheme=CACHE),
}


def on_gpu(batch):
    return {name: tensor.to(DEVICE) for name, tensor in batch.items()}


def assert_as_good_as_on_the_cpu(dense, name, recipe, **options):
    batch, cpu, gpu = models.inputs(name, seed=1), copy.deepcopy(dense), copy.deepcopy(dense).to(DEVICE)
    expected = models.logits(dense, batch)
    reports = [
        quantize(model, recipe, dataset=[models.inputs(name)], progress=False, **options) for model in (cpu, gpu)
    ]
    assert (reports[0].folds, reports[0].fallbacks) == (reports[1].folds, reports[1].fallbacks)
    error = models.distance(models.logits(gpu, on_gpu(batch)).cpu(), expected)
    assert error < 1.3 * models.distance(models.logits(cpu, batch), expected) + 1e-3
    assert kernels(gpu) == {"triton"}


@pytest.mark.parametrize("name", sampled(RECIPES, "FP8_DYNAMIC", "smoothquant", "actorder", "kv_cache"))
def test_every_algorithm(name):
    assert_as_good_as_on_the_cpu(models.tiny(hidden_size=128, head_dim=32), "llama", RECIPES[name])


@pytest.mark.parametrize("name", sampled(models.ARCHITECTURES, "gpt2"))
def test_every_architecture(name):
    assert_as_good_as_on_the_cpu(models.tiny(name), name, "W4A16", group_size=32)


@on_hardware
def test_a_hybrid_stack():
    assert_as_good_as_on_the_cpu(models.tiny("qwen3_5_4b"), "llama", "W8A8")


@pytest.mark.parametrize("name", sampled(["W4A16", "NVFP4", "teq", "kv_cache", "awq"], "kv_cache"))
def test_a_model_on_the_cpu_stays_there(name):
    model, batch = models.tiny(hidden_size=128, head_dim=32), models.inputs("llama")
    dense = models.logits(model, batch)
    quantize(model, RECIPES[name], dataset=models.tokens(), device=DEVICE, progress=False)
    assert all(tensor.is_cpu for tensor in model.state_dict().values())
    assert models.distance(models.logits(model, batch), dense) < 0.4


@on_hardware
def test_tf32_does_not_reach_calibration():
    exact = quantize(models.tiny().to(DEVICE), "W8A8", dataset=models.tokens(), progress=False)
    torch.set_float32_matmul_precision("high")
    try:
        model = models.tiny().to(DEVICE)
        report = quantize(model, "W8A8", dataset=models.tokens(), progress=False)
        assert torch.get_float32_matmul_precision() == "high"
        models.logits(model, on_gpu(models.inputs("llama")))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (report.folds, report.layers, kernels(model)) == (exact.folds, exact.layers, {"triton"})


@pytest.mark.parametrize("name", sampled(["llama", "qwen3_moe"], "llama"))
@pytest.mark.parametrize("dataset", [pytest.param(None, marks=on_hardware), models.tokens(8)], ids=["own", "given"])
def test_a_folder_run_that_spills(name, dataset, tmp_path):
    dense, batch = models.tiny(name), models.inputs(name)
    dense.save_pretrained(tmp_path / "dense")
    options = Options(dataset, num_samples=8, max_length=48, device=DEVICE, progress=False, memory_budget=0)
    streamed.run(streamed.prepare(CheckpointSource.of(tmp_path / "dense"), tmp_path / "out", "W8A8", options))
    assert models.distance(models.logits(load(tmp_path / "out"), batch), models.logits(dense, batch)) < 0.1


FOLDERS = ["llama W4A16", "llama W8A8", "llama NVFP4", "qwen3_moe W4A16"]


@pytest.fixture(scope="module", params=sampled(FOLDERS, "llama W8A8", "qwen3_moe W4A16"))
def folder(request, tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("gpu")
    name, preset = request.param.split()
    model = models.tiny(name)
    group_size = 32 if preset == "W4A16" else None
    quantize(model, preset, method="rtn", dataset=models.tokens(), group_size=group_size, progress=False)
    model.save_pretrained(tmp_path / "packed")
    return tmp_path / "packed"


@pytest.mark.parametrize("route", sampled(["device_map", "moved", "cpu", "disk"], "device_map", "moved", "cpu"))
def test_ways_onto_the_gpu(folder, route, tmp_path):
    batch = models.inputs("llama")
    expected = models.logits(load(folder), batch)
    split = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], FIRST)
    places = {"device_map": DEVICE, "moved": None}.get(route, {**split, "model.layers.1": route})
    model = load(folder, device_map=places, offload_folder=tmp_path / "offload")
    model = model.to(DEVICE) if places is None else model
    assert models.distance(models.logits(model, on_gpu(batch)).cpu(), expected) < 0.02
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(models.logits(load(tmp_path / "again"), batch), expected)


def assert_greedy(sequences, on_cpu):
    """Each of the last eight tokens is the CPU's choice, or so close to it that rounding can decide."""
    sequences = sequences.cpu()
    scores = models.logits(on_cpu, sequences)[:, -9:-1]
    if (end := on_cpu.generation_config.eos_token_id) is not None:
        scores[..., end] = scores.min()
    shortfall = scores.amax(-1) - scores.gather(-1, sequences[:, -8:, None])[..., 0]
    assert shortfall.max() < 0.1 * scores.std()


@on_hardware
def test_generation_in_compiled_cuda_graphs(folder, monkeypatch):
    prompt, options = models.tokens(1, 8), {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
    on_cpu, model = load(folder), load(folder, device_map=DEVICE)
    assert_greedy(model.generate(prompt.to(DEVICE), **options), on_cpu)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph) or replay(graph))
    torch.compiler.reset()
    counters.clear()
    options |= {"cache_implementation": "static", "compile_config": CompileConfig(fullgraph=True)}
    assert_greedy(model.generate(prompt.to(DEVICE), **options), on_cpu)
    # Of the seven steps after the prompt, the first warms up and the second is recorded.
    assert len(replays) >= 5
    assert len(set(replays)) == 1
    assert not counters["inductor"]["cudagraph_skips"]
    assert kernels(model) == {"triton"}


def test_generation_eager_and_in_recorded_graphs(folder, monkeypatch):
    prompt, options = models.tokens(2, 8), {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
    on_cpu, model = load(folder), load(folder, device_map=DEVICE)
    assert_greedy(model.generate(prompt.to(DEVICE), **options), on_cpu)
    device, replays = device_for(model.device), []

    def record(work, original=device.record):
        output, replay = original(work)
        return output, lambda: replays.append(replay())

    monkeypatch.setattr(device, "record", record)
    assert use_graphs(model)
    for calls in (1, 2):
        assert_greedy(model.generate(prompt.to(DEVICE), **options), on_cpu)
        assert len(replays) >= 6 * calls  # Of the seven steps after the prompt, the first warms up.


@on_hardware
@torch.no_grad()
@pytest.mark.parametrize("tokens", [1, 40])
def test_a_capture_after_warming_up(folder, tokens):
    """A capture fails if anything waits for the device, so this also shows that experts do not."""
    mlp, x = load(folder, device_map=DEVICE).model.layers[0].mlp, torch.randn(1, tokens, 64, device=DEVICE)
    for module in mlp.modules():
        if hasattr(module, "warm_up"):
            module.warm_up(x.dtype)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        x[0] @ x[0].T  # cuBLAS sets itself up, for the router
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        output = mlp(x)
    x.normal_()
    graph.replay()
    assert models.distance(output, mlp(x)) < 1e-5


def test_gradients_reach_the_input(folder):
    gradients = []
    for device in ("cpu", DEVICE):
        x = torch.randn(2, 5, 64, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()
        load(folder, device_map=device)(inputs_embeds=x).logits.square().sum().backward()
        gradients.append(x.grad.cpu())
    assert models.distance(*gradients) < 0.02
