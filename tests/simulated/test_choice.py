"""The device that the commands choose, and going on when it runs out of memory."""

import copy
import io
from unittest.mock import patch

import pytest
import torch
from support import models, simulated_backend
from support.accelerator import load
from support.runs import run
from support.simulated_backend import watching

from hf_quant_plugin import FallbackWarning, evaluate, quantize
from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.kernels.devices import choice
from hf_quant_plugin.make.calibration.engine.resume import ResumeState

ROWS = models.token_rows(2)
GB = 10**9
pytestmark = pytest.mark.filterwarnings("ignore::hf_quant_plugin.FallbackWarning")


def test_generate_and_chat_use_the_gpu_with_graphs_and_say_so(cli, folders, simulated, monkeypatch):
    arguments = folders / "W4A16", "--max-new-tokens", 6, "--temperature", 0
    expected = cli("generate", *arguments, "Hello", "--device", "cpu")
    assert "Device: cpu." in expected.err
    assert not simulated.to_device.total()
    for command in (["generate", *arguments, "Hello"], ["chat", *arguments]):
        monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
        with watching() as seen:
            result = cli(*command)
        assert "Device: sim:0 (Simulated)." in result.err
        assert result.out == expected.out
        assert seen.replays


def test_the_server_is_given_the_chosen_device_and_graphs(cli, folders, monkeypatch):
    started = []
    monkeypatch.setattr("hf_quant_plugin.cli.generation._check_port", lambda *_: None)
    monkeypatch.setattr("hf_quant_plugin.cli.server.Server.run", lambda *arguments: started.extend(arguments))
    assert "Device: sim:0" in cli("serve", folders / "W4A16").err
    server, load_model, *_ = started
    model = load_model(device_map=server.settings["device"])
    settings = copy.deepcopy(model.generation_config)
    settings.update(max_new_tokens=5, min_new_tokens=5)
    with watching() as seen:
        model.generate(input_ids=models.IDS.to("sim"), generation_config=settings)
    assert seen.replays


def test_quantize_and_eval_use_the_gpu_and_say_so(cli, folders, tmp_path):
    for command in (
        ["quantize", folders / "dense", "-o", tmp_path / "out", "-r", "W8A16", "--method", "rtn"],
        ["eval", tmp_path / "out", "--base-model", folders / "dense", "--num-samples", 1, "--device", "auto"],
    ):
        with watching() as seen:
            result = cli(*command)
        assert result.status == 0, result.err
        assert "on sim:0 (Simulated)." in result.err
        assert seen.to_device.total() > 100_000


@pytest.mark.parametrize(
    ("kind", "preset", "size", "device_map", "words"),
    [
        ("cuda", "W3A16", 4 * GB, "sim:0", "Simulated"),
        ("cuda", "W4A16", 12 * GB, "auto", "all sim devices"),
        ("cuda", "W4A16", 30 * GB, "cpu", "GB free"),
        ("cuda without triton", "W4A16", 4 * GB, "sim:0", "Simulated"),
        ("cuda without triton", "W3A16", 4 * GB, "cpu", "no fast kernel"),
        ("mps", "W4A16", 4 * GB, "cpu", "one call"),
        ("mps", "NVFP4", 4 * GB, "cpu", "float8"),
        ("mps", None, 4 * GB, "sim:0", "Simulated"),
        ("xpu", "W8A16", 4 * GB, "sim:0", "Simulated"),
        ("unknown", "W4A16", 4 * GB, "cpu", "no fast kernel"),
    ],
)
def test_the_device_for_writing_text(kind, preset, size, device_map, words):
    with watching(capacity=8 * GB):
        chosen = choice.for_generation([PRESETS[preset]] if preset else [], size)
    assert chosen.device_map == device_map
    assert words in str(chosen)


def test_calibration_takes_the_first_gpu_with_room_or_else_the_cpu():
    with watching(capacity=3_000_000):
        taken = torch.empty(2_000_000, dtype=torch.uint8, device="sim:0")
        chosen = [str(choice.for_calibration(None, [], size).device) for size in (1, taken.nbytes, 2 * taken.nbytes)]
    assert chosen == ["sim:0", "sim:1", "cpu"]


@pytest.mark.parametrize(("ranks", "device"), [(2, "sim:1"), (3, "cpu")])
def test_each_rank_gets_a_gpu_of_its_own_or_all_get_the_cpu(monkeypatch, ranks, device):
    for name, value in {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "RANK": 1, "LOCAL_RANK": 1}.items():
        monkeypatch.setenv(name, str(value))
    assert str(choice.for_calibration("auto", []).device) == device


def test_a_model_in_memory_stays_on_the_cpu_unless_auto_is_asked_for(simulated):
    quantize(models.tiny(size=models.NARROW), "W8A16", method="rtn", progress=False)
    assert not simulated.to_device.total()
    quantize(models.tiny(size=models.NARROW), "W8A16", method="rtn", device="auto", progress=False)
    assert simulated.to_device.total()


def test_smaller_batches_finish_a_run_that_the_gpu_could_not_hold():
    dense = models.tiny(size=models.NARROW, num_hidden_layers=1)
    options = {"method": "gptq", "dataset": models.token_rows(8, 512), "device": "sim", "progress": False}
    with watching() as seen:
        quantize(expected := copy.deepcopy(dense), "W8A16", **options)
    with watching(capacity=0.8 * seen.peak[0]), pytest.warns(FallbackWarning, match="smaller batches"):
        report = quantize(model := copy.deepcopy(dense), "W8A16", **options)
    assert [line for line in report.fallbacks if "continued" in line] == [
        "sim (Simulated) ran out of memory, so the work continued with smaller batches."
    ]
    errors = [models.distance(models.logits(each), models.logits(dense)) for each in (model, expected)]
    assert errors[0] < 1.1 * errors[1]


@pytest.mark.parametrize(("route", "error"), [("memory", torch.OutOfMemoryError), ("folder", NotImplementedError)])
def test_the_cpu_goes_on_from_the_last_finished_block(source, tmp_path, route, error):
    """The device fails for good in the middle of the second block."""
    solved, put, lift = [], ResumeState.put, simulated_backend._lift

    def note(state, key, entry):
        if key.startswith("layer."):
            solved.append(key)
        put(state, key, entry)

    def fail(*arguments):
        if len(solved) >= 10:
            raise error("aten::mm")
        return lift(*arguments)

    options = {"method": "gptq", "dataset": ROWS, "device": "sim", "progress": False}
    with patch.object(ResumeState, "put", note), patch.object(simulated_backend, "_lift", fail):
        if route == "folder":
            report = run(source, tmp_path / "out", "W8A16", **options)
        else:
            report = quantize(model := load(source), "W8A16", **options)
    assert report.fallbacks[-1].endswith("so the work continued on the CPU.")
    assert len(report.layers) == 21
    assert sum(".layers.0." in key for key in solved) == 7
    model = load(tmp_path / "out") if route == "folder" else model
    assert models.distance(models.logits(model), models.logits(load(source))) < 0.03


def test_evaluation_goes_on_when_the_gpu_is_full(folders):
    sides = folders / "W4A16", folders / "dense"
    with watching(capacity=100_000), pytest.warns(FallbackWarning, match="on the CPU"):
        quality = evaluate(*sides, dataset=ROWS, progress=False)
    assert quality.kl == evaluate(*sides, dataset=ROWS, device="cpu", progress=False).kl
