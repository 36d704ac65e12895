"""What a run says about its time, and its one progress bar. The time itself is checked in benchmarks/scale.py."""

import json
import random

import pytest
import transformers as tf
from support import models
from support.runs import NEAREST, prepare, run

from hf_quant_plugin import HfQuantConfig, quantize
from hf_quant_plugin.checkpoint.config_only import ConfigOnlySource
from hf_quant_plugin.make.oneshot import streamed
from hf_quant_plugin.make.oneshot.cost_model import CostModel
from hf_quant_plugin.make.oneshot.duration import Duration
from hf_quant_plugin.make.options import Options
from hf_quant_plugin.utils import progress

pytestmark = pytest.mark.filterwarnings("ignore::hf_quant_plugin.FallbackWarning")
LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "dtype": "bfloat16",
}


@pytest.fixture
def bars(monkeypatch):
    """The positions that each visible progress bar has taken, as shares of its total."""
    drawn = []

    class Bar(progress.tqdm):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.positions = []
            if not settings["disable"]:
                drawn.append(self.positions)

        def update(self, amount):
            super().update(amount)
            self.positions.append(self.n / (self.total or 1))

    monkeypatch.setattr(progress, "tqdm", Bar)
    return drawn


@pytest.mark.parametrize("route", ["in memory", "while loading", "folder to folder"])
def test_every_route_says_its_time_first_and_moves_one_bar_to_its_end(route, source, tmp_path, bars, capsys):
    options = {"dataset": models.token_rows(), "bits": 9}
    if route == "in memory":
        quantize(tf.AutoModelForCausalLM.from_pretrained(source), **options)
    elif route == "while loading":
        tf.AutoModelForCausalLM.from_pretrained(source, quantization_config=HfQuantConfig(**options))
    else:
        run(source, tmp_path / "out", progress=True, **options)
    printed = capsys.readouterr().err
    assert printed.index("Time: about") < printed.index("Measuring sensitivity")
    (positions,) = bars
    assert positions == sorted(positions)
    assert len(set(positions)) > 10
    assert positions[-1] == 1


@pytest.mark.parametrize("seed", range(50))
def test_the_bar_never_moves_back_or_past_its_end(seed, bars):
    rng = random.Random(seed)
    seconds = {name: rng.random() for name in "abc"}
    with progress.whole_run(seconds, shown=True):
        for name in seconds:
            with progress.step(name), progress.Progress(True).stage(name, 7, rng.random()) as advance:
                for _ in range(rng.randrange(10)):
                    advance(1)
    (positions,) = bars
    assert positions == sorted(positions)
    assert positions[-1] == 1


def test_only_a_long_run_names_the_quick_way(source, tmp_path):
    assert str(Duration({"quantizing": 590}, 20, "cpu")) == "Time: about 10 minutes on cpu."
    assert "2.0 hours on cpu. A preset with --method rtn" in str(Duration({"quantizing": 7200}, 20, "cpu"))
    assert prepare(source, tmp_path / "out", NEAREST).estimate.duration.quick_seconds is None


@pytest.mark.parametrize("options", [{}, {"bits": 4.5}, {"dataset": ["Some text."]}], ids=str)
def test_a_config_alone_gives_an_estimate_that_holds_no_whole_model(tmp_path, options):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    job = streamed.prepare(ConfigOnlySource(str(tmp_path)), None, None, Options(**options))
    assert job.estimate.whole_model_step is None
    assert "assumed" in job.data.summary


def test_a_size_target_is_charged_for_trying_llama_cpps_scales_only_if_it_may_choose_them(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))

    def elements(**options):
        job = streamed.prepare(ConfigOnlySource(str(tmp_path)), None, None, Options(**options))
        costs = CostModel(job.meta_model, job.plan, job.data, job.options).work()["quantizing"]
        return sum(cost.elements for cost in costs)

    assert elements(bits=5, runtime="vllm") < elements(bits=5) / 2
