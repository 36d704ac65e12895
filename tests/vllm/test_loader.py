"""Quantize, save, and load the folder in vLLM. Its logits must be ours, or the dry run must have said why not."""

import contextlib
import gc
import io
import json
from dataclasses import dataclass
from functools import cache

import cases
import loader
import pytest
import torch
import vllm
from support import models
from support.runs import Child

import hf_quant_plugin as hq
from hf_quant_plugin.cli import main

IDS, CALIBRATION = models.tokens(1, seed=1), list(models.tokens())


@dataclass
class Result:
    problems: list[str]
    refusal: str | None = None
    #: Relative distances of the logits, with activations left dense on both sides, and with them rounded.
    weights_only: float | None = None
    rounded: float | None = None


def dry_run_problems(folder, recipe, options=()):
    text = recipe if isinstance(recipe, str) else json.dumps(recipe)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in dict(options).items()]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(["quantize", str(folder), "--recipe", text, "--dry-run", "--json", *flags])
    return json.loads(output.getvalue())["vllm"]["problems"]


def distance(served, model, round_activations):
    theirs = served.logits(IDS[0], round_activations)
    ours = models.logits(model, {"input_ids": IDS, "use_cache": False})[0]
    return models.distance(theirs - theirs.mean(-1, keepdim=True), ours - ours.mean(-1, keepdim=True))


def try_recipe(model, recipe, folder):
    recipe, options = ("W4A16", recipe) if isinstance(recipe, cases.Options) else (recipe, {})
    model.save_pretrained(folder / "dense")
    problems = dry_run_problems(folder / "dense", recipe, options)
    hq.quantize(model, recipe, dataset=CALIBRATION, progress=False, **options)
    model.save_pretrained(folder / "quantized")
    try:
        served = loader.Served(folder / "quantized", multimodal=hasattr(model.config, "vision_config"))
    except Exception as error:
        return Result(problems, refusal=repr(error))
    ours = hq.load(folder / "quantized", dtype=torch.float32)
    rounded = distance(served, ours, round_activations=True)
    return Result(problems, weights_only=distance(served, ours.dequantize(), round_activations=False), rounded=rounded)


@cache
def dense_model(name):
    model = cases.build(name)
    loader.preload(type(model).__name__)
    return model


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Each case has a forked process, since vLLM keeps global state. They inherit the imports of this first run."""
    model, folder = cases.build("llama"), tmp_path_factory.mktemp("warm")
    model.save_pretrained(folder)
    dry_run_problems(folder, "W4A16")
    hq.quantize(model, "W4A16", dataset=CALIBRATION, progress=False)
    model.save_pretrained(folder / "quantized")
    gc.freeze()

    def run(case, recipe):
        model, folder = dense_model(case.partition("-")[0]), tmp_path_factory.mktemp("case")
        result = Child(lambda: try_recipe(model, recipe, folder)).result()
        if isinstance(result, BaseException):
            raise result
        print(case, result)
        return result

    return run


@pytest.mark.parametrize("case", cases.LOADED)
def test_it_loads_and_gives_our_logits(run, case):
    result = run(case, cases.LOADED[case])
    assert (result.refusal, result.problems) == (None, [])
    assert result.weights_only < 2e-3
    # Rounding magnifies last-bit differences, so this rules out only a gross misreading of the activations' scales.
    assert result.rounded < 0.7


@pytest.mark.parametrize("case", cases.MXFP6_EXPERTS)
def test_mxfp6_experts_load_from_0_36_on(run, case):
    result = run(case, cases.MXFP6_EXPERTS[case])
    assert result.problems == []
    if vllm.__version_tuple__ < (0, 36):
        assert result.refusal
    else:
        assert result.refusal is None
        assert result.weights_only < 2e-3


@pytest.mark.parametrize("case", cases.REFUSED)
def test_the_dry_run_foresees_a_refusal_or_misreading(run, case):
    result = run(case, cases.REFUSED[case])
    assert result.problems
    assert result.refusal or result.weights_only > 0.05, "vLLM neither refuses nor misreads it"
