"""Layers that see only some of a batch's tokens."""

import torch
from support import architectures
from support.models import distance

from hf_quant_plugin import quantize


def test_an_expert_that_takes_every_token_of_the_trace_calibrates_on_fewer():
    """In the trace, its output is all that the block adds to the residual stream."""
    model = architectures.build("switch_transformers")
    rows = torch.randint(3, architectures.VOCABULARY - 8, (4, 48), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = model(input_ids=rows, decoder_input_ids=rows).logits
        quantize(model, "W4A16", dataset=list(rows), progress=False)
        assert distance(model(input_ids=rows, decoder_input_ids=rows).logits, expected) < 0.5
