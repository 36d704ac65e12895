"""Score checkpoints against their base model with stock transformers, in a process without the plugin.

Arguments: the base model, a JSON object that maps each checkpoint to its texts, {name: [path, rows]}, and optionally
a device. Adds the mean KL divergence in nats per token, perplexity and top-1 agreement on 512 tokens of each row to
the checkpoint's scores.json. Both models run in float32.
"""

import contextlib
import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def load(checkpoint: str, device: str) -> torch.nn.Module:
    """A checkpoint loaded by stock transformers, decompressed and in float32 on `device`."""
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    # The first call decompresses. NVFP4 comes out as bfloat16, so that call then fails on mixed dtypes.
    with contextlib.suppress(RuntimeError):
        model(torch.ones(1, 2, dtype=torch.long))
    return torch.nn.Module.to(model, device, torch.float32)


def references(base_name: str, wanted: set[tuple[str, int]], device: str) -> dict[tuple[str, int], list]:
    """The token ids of each wanted text's rows, with the base model's log-probabilities for them.

    The base model is freed on return, before any checkpoint is loaded.
    """
    tokenizer, base = AutoTokenizer.from_pretrained(base_name), load(base_name, device)

    def reference(path: str, rows: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
        texts = [json.loads(line)["text"] for line in Path(path).read_text(encoding="utf-8").splitlines()[:rows]]
        encoded = (tokenizer(text, return_tensors="pt").input_ids[:, :512].to(device) for text in texts)
        return [(ids, base(ids).logits[0, :-1].log_softmax(-1)) for ids in encoded]

    return {text: reference(*text) for text in wanted}


@torch.no_grad()
def main(base_name: str, jobs: dict[str, dict[str, tuple[str, int]]], device: str = "cpu") -> None:
    """Score each checkpoint in `jobs` on its texts, and add the results to its scores.json."""
    expected = references(base_name, {tuple(text) for texts in jobs.values() for text in texts.values()}, device)
    for checkpoint, texts in jobs.items():
        model = load(checkpoint, device)
        path = Path(checkpoint, "scores.json")
        scores = json.loads(path.read_text()) if path.exists() else {}
        for name, text in texts.items():
            kl, nll, agree = torch.cat([_per_token(model, *pair) for pair in expected[*text]], 1).double().mean(1)
            scores[name] = {"kl": kl.item(), "perplexity": nll.exp().item(), "top1": agree.item()}
        path.write_text(json.dumps(scores))
        del model  # or it is still held while the next one loads


def _per_token(model: torch.nn.Module, ids: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """The KL divergence, negative log-likelihood and top-1 agreement at each position of one row: `[3, tokens - 1]`."""
    actual = model(ids).logits[0, :-1].log_softmax(-1)
    kl = (expected.exp() * (expected - actual)).sum(-1)
    return torch.stack([kl, -actual.gather(1, ids[0, 1:, None])[:, 0], actual.argmax(-1) == expected.argmax(-1)])


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]), *sys.argv[3:])
