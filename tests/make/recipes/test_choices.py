"""The options that stand in for a recipe file, and the knapsack behind a size."""

import itertools
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import models
from support.runs import NEAREST, assert_same_checkpoint, prepare, run

import hf_quant_plugin as hq
from hf_quant_plugin.errors import DataError, HfQuantError
from hf_quant_plugin.make.recipes.allocation import knapsack
from hf_quant_plugin.make.recipes.choices import ignored_layers
from hf_quant_plugin.utils.sizes import size_in_bytes

OPTIONS = st.lists(st.tuples(st.integers(1, 50), st.integers(0, 100)), min_size=1, max_size=4)


@given(st.lists(OPTIONS, min_size=1, max_size=5), st.integers(0, 120), st.sampled_from([1, 10**9]))
def test_the_knapsack_matches_a_search_of_all_choices(items, spare, unit):
    sizes, losses = [[unit * size for size, _ in own] for own in items], [[loss for _, loss in own] for own in items]
    budget = sum(map(min, sizes)) + unit * spare + unit // 2

    def totals(picks):
        return [sum(own[pick] for own, pick in zip(table, picks, strict=True)) for table in (sizes, losses)]

    everything = map(totals, itertools.product(*(range(len(own)) for own in items)))
    size, loss = totals(knapsack(sizes, losses, budget))
    assert size <= budget
    assert loss == min(loss for size, loss in everything if size <= budget)


@pytest.mark.parametrize(
    ("text", "count"),
    [("92MB", 92_000_000), ("92mb", 92_000_000), ("4.1 GB", 4_100_000_000), ("4G", 4 * 10**9), ("1MiB", 2**20), (7, 7)],
)
def test_sizes_are_decimal(text, count):
    assert size_in_bytes(text, "size") == count


@pytest.mark.parametrize(
    ("pattern", "count"),
    [
        ("down_proj", 2),
        ("*.down_proj", 2),
        ("layers.1.mlp", 3),
        ("re:.*[qk]_proj$", 4),
        ("LlamaMLP", 6),
        ("lm_head", 1),
    ],
)
def test_ignore_takes_names_parts_wildcards_patterns_and_classes(pattern, count):
    assert len(ignored_layers(models.tiny(), [pattern])) == count


@pytest.mark.parametrize(
    ("method", "modifiers"),
    [
        ("rtn", ["QuantizationModifier"]),
        ("gptq", ["GPTQModifier"]),
        ("awq", ["AWQModifier", "QuantizationModifier"]),
        ("autoround", ["AutoRoundModifier"]),
        ("Realign", ["RealignModifier"]),
    ],
)
def test_a_method_keeps_the_presets_scheme_and_layers(source, method, modifiers):
    plan, preset = prepare(source, None, "W8A8", method=method).plan, prepare(source, None, "W8A8").plan
    assert [modifier.name for modifier in plan.recipe.modifiers] == modifiers
    assert {n: str(la.scheme) for n, la in plan.layers.items()} == {
        n: str(la.scheme) for n, la in preset.layers.items()
    }


@pytest.mark.slow
def test_the_saved_recipe_holds_the_choices(source, tmp_path):
    report = run(source, tmp_path / "first", method="awq", ignore=["down_proj"], embedding_bits=6)
    assert report.preset is None
    assert not any("down_proj" in layer.name for layer in report.layers)
    run(source, tmp_path / "again", tmp_path / "first" / "recipe.yaml")
    assert_same_checkpoint(tmp_path / "again", tmp_path / "first")


@pytest.mark.slow
def test_a_dtype_gives_what_a_model_loaded_in_it_gives(source, tmp_path):
    run(source, tmp_path / "streamed", dtype="float16")
    for name, loaded, options in (("loaded", torch.float16, {}), ("cast", "auto", {"dtype": torch.float16})):
        model = hq.load(source, dtype=loaded)
        hq.quantize(model, dataset=models.token_rows(), progress=False, **options)
        model.save_pretrained(tmp_path / name)
        assert_same_checkpoint(tmp_path / name, tmp_path / "streamed")
    assert json.loads((tmp_path / "streamed" / "config.json").read_text())["dtype"] == "float16"


def test_a_run_that_fails_undoes_the_cast():
    model = models.tiny()
    before = models.logits(model)
    with pytest.raises(DataError):
        hq.quantize(model, dtype="bfloat16", dataset=[torch.tensor([1, 10**6])], progress=False)
    assert torch.equal(models.logits(model), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "gtpq"}, "use one of rtn, gptq"),
        ({"method": "gptq", "recipe": NEAREST}, "the recipe names its own"),
        ({"ignore": "dwn_proj"}, "'dwn_proj' matches no layer"),
        ({"ignore": [3]}, "names or patterns"),
        ({"embedding_bits": 16}, "use one of 2, 3"),
        ({"embedding_bits": 4, "ignore": "lm_head"}, "or they are ignored"),
        ({"dtype": torch.int8}, "use one of auto, float32"),
    ],
)
def test_a_bad_choice_is_refused(source, options, message):
    with pytest.raises(HfQuantError, match=message):
        prepare(source, None, **options)
