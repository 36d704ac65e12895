"""Scoring a single model against its base."""

from hf_quant_plugin.make.evaluation.scores import compare_each


def compare(model, *args, **kwargs):
    (scores,) = compare_each([model], *args, **kwargs)
    return scores
