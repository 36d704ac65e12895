"""An option that is declared once reaches every entry point."""

import inspect
import pydoc
import shlex

import pytest
import torch
import transformers as tf

from hf_quant_plugin import HfQuantConfig, HfQuantError, quantize, quantize_and_push
from hf_quant_plugin.make.options import QuantizeOptions, options_in
from hf_quant_plugin.make.options.pushing import DestinationOptions, PipelineOptions, PushOptions
from hf_quant_plugin.make.workflows.hub.upload import Destination

#: For each option: a value in Python, the same as flags, and the value that the run must get.
EXAMPLES = {
    "dataset": ("rows.jsonl", "--dataset rows.jsonl", "rows.jsonl"),
    "text_column": ("text", "--text-column text", "text"),
    "general_text": (True, "--general-text", True),
    "tokenizer": ("base", "--tokenizer base", "base"),
    "num_samples": (3, "--num-samples 3", 3),
    "max_length": (9, "--max-length 9", 9),
    "shuffle": (True, "--shuffle", True),
    "seed": (7, "--seed 7", 7),
    "size": ("90kB", "--size 90kB", 90_000),
    "bits": (9.5, "--bits 9.5", 9.5),
    "group_size": (32, "--group-size 32", 32),
    "embedding_bits": (8, "--embedding-bits 8", 8),
    "runtime": ("vLLM", "--runtime vLLM", "vllm"),
    "method": ("gptq", "--method gptq", "gptq"),
    "ignore": (["q_proj", "o_proj"], "--ignore q_proj --ignore o_proj", ("q_proj", "o_proj")),
    "fold": (False, "--no-fold", False),
    "dtype": (torch.float16, "--dtype float16", torch.float16),
    "device": ("cpu", "--device cpu", "cpu"),
    "memory_budget": ("1KiB", "--memory-budget 1KiB", 1024),
    "progress": (False, "--quiet", False),
}


class Reached(BaseException):
    """Ends a run at the point where its recipe is planned, and carries the options that it has there."""


@pytest.fixture
def options_of_run(base, data, cli, tmp_path, monkeypatch):
    """Returns the options with which an entry point starts its run, given the examples of these names."""

    def stop(planner, recipe):
        raise Reached(planner.options)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hf_quant_plugin.make.oneshot.planning.Planner.plan", stop)
    from_pretrained = tf.AutoModelForCausalLM.from_pretrained

    def start(entry_point, names):
        options = {name: EXAMPLES[name][0] for name in names}
        flags = " ".join(EXAMPLES[name][1] for name in names).split()
        calls = {
            "quantize": lambda: quantize(from_pretrained(base), **options),
            "HfQuantConfig": lambda: from_pretrained(base, quantization_config=HfQuantConfig(**options)),
            "quantize_and_push": lambda: quantize_and_push(base, "team/small", **options),
            "command": lambda: cli("quantize", base, "--output", "out", *flags),
        }
        with pytest.raises(Reached) as caught:
            calls[entry_point]()
        return vars(caught.value.args[0])

    return start


def test_every_declared_option_has_an_example():
    assert EXAMPLES.keys() == options_in(QuantizeOptions).keys()


@pytest.mark.parametrize("entry_point", ["quantize", "HfQuantConfig", "quantize_and_push", "command"])
def test_every_option_reaches_the_run_from_every_entry_point(options_of_run, entry_point):
    # These two state the same limit, so a run takes only one of them.
    for left_out in ("size", "bits"):
        expected = {name: example[2] for name, example in EXAMPLES.items()} | {left_out: None}
        assert options_of_run(entry_point, EXAMPLES.keys() - {left_out}) == expected


def test_the_command_has_the_defaults_of_the_function(options_of_run):
    assert options_of_run("command", []) == options_of_run("quantize", [])


@pytest.mark.parametrize(
    ("function", "group"),
    [(quantize, QuantizeOptions), (HfQuantConfig, QuantizeOptions), (quantize_and_push, PipelineOptions)],
)
def test_a_signature_shows_each_option_with_its_default(function, group):
    shown = {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}
    assert shown.items() >= {name: option.default for name, option in options_in(group).items()}.items()


@pytest.mark.parametrize(("function", "group"), [(quantize, QuantizeOptions), (quantize_and_push, PipelineOptions)])
def test_help_explains_each_option(function, group):
    shown = " ".join(pydoc.render_doc(function).split())
    assert [name for name, option in options_in(group).items() if f"{name}: {option.help}" not in shown] == []


@pytest.mark.parametrize(("command", "group"), [("quantize", PipelineOptions), ("push", PushOptions)])
def test_a_commands_help_explains_each_option(cli, monkeypatch, command, group):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 400)
    shown = cli(command, "--help").out
    texts = [option.off_help or option.help for option in options_in(group).values() if option.has_flag]
    assert [text for text in texts if text not in shown] == []


@pytest.mark.parametrize(
    ("call", "suggestion"),
    [
        (lambda: quantize(None, num_sample=1), "num_samples"),
        (lambda: quantize(None, recipy="W4A16"), "recipe"),
        (lambda: HfQuantConfig(datset=None), "dataset"),
        (lambda: HfQuantConfig(fuse_block=False), "fuse_blocks"),
        (lambda: quantize_and_push("model", "team/small", privat=True), "private"),
    ],
)
@pytest.mark.parametrize("error", [HfQuantError, TypeError])
def test_an_unknown_option_is_refused_with_the_nearest_name(call, suggestion, error):
    with pytest.raises(error, match=f"Did you mean '{suggestion}'"):
        call()


def test_a_config_with_a_device_survives_json():
    config = HfQuantConfig(device=torch.device("cpu"), progress=False)
    assert '"device": "cpu"' in config.to_json_string()
    assert HfQuantConfig.from_dict(config.to_dict()) == config


def test_an_option_that_is_set_on_a_config_later_takes_effect():
    config = HfQuantConfig(recipe="W8A8")
    config.num_samples = 4
    assert config.to_dict()["num_samples"] == 4


def test_the_command_for_a_retry_repeats_every_option_of_the_destination(hub, packed, cli):
    options = {"private": True, "revision": "v2", "create_pr": True, "overwrite": True}
    options |= {"commit_message": "--Four bits", "commit_description": "It's\nsmall"}
    assert options.keys() == {name for name, option in options_in(DestinationOptions).items() if option.has_flag}
    _, *command = shlex.split(Destination("team/small", token="a secret", **options).command(packed))
    assert "a secret" not in command
    assert cli(*command).status == 0
    repo = hub.repos["team/small"]
    assert repo.private
    assert repo.refs.keys() == {"main", "v2", "refs/pr/1"}
    assert (repo.at("refs/pr/1").message, repo.at("refs/pr/1").description) == ("--Four bits", "It's\nsmall")
