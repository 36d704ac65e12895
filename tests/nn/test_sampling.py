"""The faster logits processors against those of transformers, bit for bit."""

import math
from unittest import mock

import pytest
import torch
import transformers as tf
from support import models
from support.fusing import PADDED, pair

from hf_quant_plugin.nn.sampling import faster_criteria, faster_processors
from hf_quant_plugin.nn.token_choice import Scores


def assert_same_scores(processors, scores, length=3):
    stock, ids = tf.LogitsProcessorList(processors), torch.zeros(len(scores), length, dtype=torch.int64)
    before = scores.clone()
    torch.testing.assert_close(
        faster_processors(stock)(ids, scores), stock(ids, before), rtol=0, atol=0, equal_nan=True
    )
    torch.testing.assert_close(scores, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("seed", range(60))
def test_top_k_and_top_p_keep_the_same_scores_with_ties(seed):
    generator = torch.Generator().manual_seed(seed)
    size = (7, 99, 1500, 20_011)[seed % 4]
    # Coarse scores tie at both cuts, and equal ones put sums right on the threshold.
    scores = (torch.randn(2, size, generator=generator) * (0.1, 2, 8, 1000, 0)[seed % 5]).round() / 4
    top_k, top_p = (1, 10, 20, 50, 300, 30_000)[seed // 10], (0.0, 0.5, 0.8, 0.9, 0.95, 1.0, 0.3)[seed % 7]
    keep = 1 + seed % 3
    assert_same_scores([tf.TopKLogitsWarper(top_k), tf.TopPLogitsWarper(top_p, min_tokens_to_keep=keep)], scores)
    assert_same_scores([tf.TemperatureLogitsWarper(0.7), tf.TopKLogitsWarper(top_k), tf.MinPLogitsWarper(0.1)], scores)


@pytest.mark.parametrize("odd", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("where", [slice(5, 6), slice(-1, None), slice(3, None)])
def test_scores_that_are_not_finite(odd, where):
    scores = torch.randn(1, 3001, generator=torch.Generator().manual_seed(0))
    scores[0, where] = odd
    assert_same_scores([tf.TopKLogitsWarper(8), tf.TopPLogitsWarper(0.9)], scores)


@pytest.mark.parametrize("length", [4, 5, 6, 7])
def test_a_least_length(length):
    processors = [tf.MinLengthLogitsProcessor(5, [1, 500]), tf.MinNewTokensLengthLogitsProcessor(3, 4, 2)]
    assert_same_scores(processors, torch.arange(18.0).view(2, 9), length)


def test_a_packed_model_samples_the_same_tokens_without_sorting_the_vocabulary():
    def sampled(model):
        torch.manual_seed(3)
        how = {"do_sample": True, "top_k": 20, "top_p": 0.95, "temperature": 0.7, "repetition_penalty": 1.1}
        with mock.patch.object(torch, "sort", wraps=torch.sort) as sort:
            return model.generate(PADDED, attention_mask=PADDED > 0, max_new_tokens=30, **how), sort.call_count

    (actual, sorts), (expected, stock_sorts) = map(sampled, pair())
    assert torch.equal(actual, expected)
    assert sorts <= 1
    assert stock_sorts == sampled(models.tiny(eos_token_id=None))[1] == 30


@pytest.mark.parametrize("seed", range(12))
def test_a_draw_gives_the_token_of_torch_and_leaves_its_generator_in_the_same_state(seed):
    generator = torch.Generator().manual_seed(seed)
    scores = torch.randn(1 + seed % 3, (100, 312, 313, 5000)[seed % 4], generator=generator)
    scores[scores < 1.5] = -math.inf
    scores[:, -1 if seed % 2 else 0] = 1.0

    def draws(scores):
        torch.manual_seed(seed)
        torch.rand(seed)
        probabilities = torch.nn.functional.softmax(scores, dim=-1)
        tokens = [torch.multinomial(probabilities, num_samples=1) for _ in range(20)]
        return torch.cat(tokens), torch.argmax(scores, dim=-1), torch.get_rng_state()

    torch.testing.assert_close(draws(scores.as_subclass(Scores)), draws(scores), rtol=0, atol=0)


def test_a_draw_from_scores_that_are_not_numbers_raises_as_torch_does():
    with pytest.raises(RuntimeError, match="probability"):
        torch.multinomial(torch.tensor([[math.nan] + [0.0] * 99]).as_subclass(Scores), num_samples=1)


@pytest.mark.parametrize("length", [1, 3, 4, 5])
def test_the_usual_stopping_criteria(length):
    stock = tf.StoppingCriteriaList([tf.MaxLengthCriteria(4, 100), tf.EosTokenCriteria([4, 8])])
    ids = torch.arange(3 * length).view(3, length)
    torch.testing.assert_close(faster_criteria(stock)(ids, None), stock(ids, None))


@pytest.mark.parametrize("seed", range(4))
def test_a_tie_at_the_edge_of_top_p_is_settled_as_stock_code_does_and_only_if_it_matters(seed, monkeypatch):
    monkeypatch.setattr("hf_quant_plugin.nn.sampling._sort_keeps_ties_in_order", lambda _: False)
    stock = tf.LogitsProcessorList([tf.TopKLogitsWarper(20), tf.TopPLogitsWarper(0.8)])
    faster = faster_processors(stock, are_kept=False)
    all_scores = torch.randn(60, 1 + seed % 2, 5000, generator=torch.Generator().manual_seed(seed)).mul(4).round() / 4
    sorts, sort = [], torch.sort
    monkeypatch.setattr(torch, "sort", lambda *given, **named: sorts.append(1) or sort(*given, **named))

    def tokens(processors):
        torch.manual_seed(seed)
        probabilities = (torch.nn.functional.softmax(processors(None, scores), dim=-1) for scores in all_scores)
        return [torch.multinomial(each, num_samples=1).tolist() for each in probabilities]

    found, settled = tokens(faster), len(sorts)
    assert found == tokens(stock)
    assert 0 < settled < sum(faster(None, scores).tie is not None for scores in all_scores)
    # Any other use of the scores sees those of the stock code.
    assert all(torch.equal(torch.cat([faster(None, scores)]), stock(None, scores)) for scores in all_scores)
