"""Matching names against long lists of patterns."""

from hf_quant_plugin.formats.targets import Matcher
from hf_quant_plugin.modeling.expert_names import target_for_all_experts


def test_a_pattern_for_the_experts_of_each_block_matches_only_that_block():
    """A Matcher would refuse this many patterns if it had to try all of them on every name."""
    targets = [target_for_all_experts(f"model.layers.{block}.mlp.experts.0.up_proj") for block in range(6000)]
    assert list(Matcher(targets).matches(["model.layers.31.mlp.experts.7.up_proj"])) == [targets[31]]
