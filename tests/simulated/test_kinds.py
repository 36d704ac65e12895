"""The main routes on each kind of accelerator, with its dtypes, its kernels and its memory."""

import copy

import peft
import pytest
import torch
from support import models
from support.accelerator import kernels, load
from support.runs import recipe
from support.simulated_backend import watching

from hf_quant_plugin import FallbackWarning, UnsupportedError, evaluate, quantize
from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.formats.storage import tensor_specs
from hf_quant_plugin.nn.cache_argument import cache_keyword, given_cache
from hf_quant_plugin.nn.graphs import use_graphs
from hf_quant_plugin.nn.linear import PackedLinear

ROWS = models.token_rows(2, 48)
GREEDY = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
pytestmark = pytest.mark.filterwarnings("ignore::hf_quant_plugin.FallbackWarning")
on_mps = pytest.mark.kind("mps")


@on_mps
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "awq"},
        {"recipe": None, "bits": 14, "method": "rtn", "runtime": "vllm"},
        {"recipe": recipe("GPTQModifier", "IQ4_XS")},
    ],
    ids=["default", "folding", "size", "gguf"],
)
def test_quantizing_on_mps_is_as_good_as_on_the_cpu(options, simulated):
    dense, errors = models.tiny(size=models.NARROW, hidden_size=64, num_hidden_layers=1), []
    for device in ("cpu", "sim"):
        model = copy.deepcopy(dense)
        report = quantize(model, **{"recipe": "W4A16", **options}, dataset=ROWS, device=device, progress=False)
        errors.append(models.distance(models.logits(model), models.logits(dense)))
    assert simulated.to_device.total() > 0
    assert not [line for line in report.fallbacks if "continued" in line]
    assert errors[1] < 1.2 * errors[0]


@on_mps
def test_evaluating_on_mps_gives_the_figures_of_the_cpu(folders):
    sides = folders / "W4A16", folders / "dense"
    on_cpu, on_device = (evaluate(*sides, dataset=ROWS, device=device, progress=False) for device in ("cpu", "sim"))
    assert on_device.kl == pytest.approx(on_cpu.kl, rel=1e-3)


@on_mps
def test_an_adapter_follows_folds_on_mps(tmp_path):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(models.tiny(num_hidden_layers=1), config)
    adapted.save_pretrained(tmp_path)
    model = models.tiny(num_hidden_layers=1)
    assert quantize(model, "W8A8", fold=True, dataset=ROWS, progress=False).folds
    loaded = peft.PeftModel.from_pretrained(model.to("sim"), tmp_path, torch_device="cpu")
    assert models.distance(models.logits(loaded, models.IDS.to("sim")).cpu(), models.logits(adapted)) < 0.1


@on_mps
def test_float8_is_refused_on_mps_before_any_work(folders):
    model = load(folders / "NVFP4A16")
    for refused in (
        lambda: load(folders / "NVFP4A16", device_map="sim"),
        lambda: model.to("sim"),
        lambda: quantize(models.tiny(), "FP8_DYNAMIC", device="sim", progress=False),
        lambda: evaluate(folders / "NVFP4A16", folders / "dense", dataset=ROWS, device="sim", progress=False),
    ):
        with pytest.raises(UnsupportedError, match=r"no float8.*CPU"):
            refused()


@pytest.mark.parametrize(
    ("kind", "kernel"),
    [
        ("cuda", "triton"),
        ("cuda without triton", "torch"),
        ("mps", "torch"),
        ("xpu", "torch"),
        ("unknown", "reference"),
    ],
)
def test_a_decoded_token_neither_waits_for_the_host_nor_copies_to_the_device(folders, kind, kernel):
    model, ids = load(folders / "W4A16", device_map="sim", dtype=torch.bfloat16), models.IDS[:1].to("sim")
    with torch.no_grad():
        model(ids[:, :1])
        cache = given_cache(model(ids))
        with watching() as seen:
            model(ids[:, :1], **{cache_keyword(model.forward): cache})
    assert kernels(model) == {kernel}
    assert not seen.syncs
    assert not seen.to_device.total()


@pytest.mark.kind("cuda without triton")
def test_a_missing_triton_is_reported_with_its_remedy(folders):
    with pytest.warns(FallbackWarning, match="slower torch kernel: Triton is missing.*pip install"):
        load(folders / "W4A16", device_map="sim")


@pytest.mark.parametrize(
    ("kind", "preset"),
    [("cuda", "W6A16"), ("unknown", "W4A16_ASYM"), ("mps", "W4A16"), ("cuda without triton", "W4A16")],
)
def test_a_layer_holds_its_weights_once_and_needs_little_scratch_memory(kind, preset):
    rows, columns = 8192, 512
    specs = tensor_specs(PRESETS[preset], rows, columns, torch.bfloat16)
    tensors = {name: torch.ones(shape).to("sim", dtype) for name, (shape, dtype) in specs.items()}
    layer = PackedLinear(PRESETS[preset], tensors, columns)
    with torch.no_grad(), watching() as seen:
        before = seen.peak[0]
        layer(torch.ones(1, columns, dtype=torch.bfloat16, device="sim"))
    assert seen.peak[0] - before < 2 * rows * columns
    with watching() as after:
        assert after.peak[0] - before < 0.05 * rows * columns


class TestGraphs:
    @pytest.fixture
    def model(self, folders):
        model = load(folders / "W4A16", device_map="sim")
        assert use_graphs(model)
        return model

    def same_tokens(self, model, folders, **options):
        expected = load(folders / "W4A16").generate(models.IDS, **GREEDY, **options)
        return torch.equal(model.generate(models.IDS.to("sim"), **GREEDY, **options).cpu(), expected)

    def test_a_model_that_waits_for_the_host_goes_on_without(self, model, folders, simulated):
        model.model.norm.register_forward_hook(lambda _, inputs, output: output * bool(output.any()))
        with pytest.warns(FallbackWarning, match="cannot be recorded"):
            assert self.same_tokens(model, folders)
        assert not simulated.replays
        assert "generate" not in vars(model)

    def test_state_in_python_is_caught_before_it_changes_a_token(self, model, folders):
        reference = load(folders / "W4A16", device_map="sim")
        for each in (model, reference):
            calls = []

            def flip(_, inputs, output, calls=calls):
                calls.append(None)
                return -output if len(calls) > 3 else output

            each.model.norm.register_forward_hook(flip)
        with pytest.warns(FallbackWarning, match="differs"):
            tokens = model.generate(models.IDS.to("sim"), **GREEDY)
        assert torch.equal(tokens, reference.generate(models.IDS.to("sim"), **GREEDY))

    def test_beams_run_without(self, model, folders, simulated):
        assert self.same_tokens(model, folders, num_beams=2)
        assert not simulated.replays

    def test_a_sliding_window_runs_without(self):
        assert not use_graphs(models.tiny("gemma2", sliding_window=8).to("sim"))
