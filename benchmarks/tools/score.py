"""Score checkpoints against their base model with stock transformers, in a process without the plugin.

Arguments: the base model, a folder that keeps its results for later calls, a JSON object that maps each checkpoint to
its texts, {name: [path, rows]}, and optionally a device. Adds the mean KL divergence in nats per token, perplexity and
top-1 agreement on 512 tokens of each row to the checkpoint's scores.json. Both models run in float32.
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


def keep_references(base_name: str, texts: dict[Path, tuple[str, int]], device: str) -> None:
    """Save each text's token ids in its file, with the base model's log-probabilities for them.

    The base model is freed on return, before any checkpoint is loaded.
    """
    tokenizer, base = AutoTokenizer.from_pretrained(base_name), load(base_name, device)
    for file, (path, rows) in texts.items():
        lines = Path(path).read_text(encoding="utf-8").splitlines()[:rows]
        encoded = [tokenizer(json.loads(line)["text"], return_tensors="pt").input_ids[:, :512] for line in lines]
        partial = file.with_suffix(".partial")
        torch.save([(ids, base(ids.to(device)).logits[0, :-1].log_softmax(-1).cpu()) for ids in encoded], partial)
        partial.rename(file)


@torch.no_grad()
def main(base_name: str, folder: Path, jobs: dict[str, dict[str, tuple[str, int]]], device: str = "cpu") -> None:
    """Score each checkpoint in `jobs` on its texts, and add the results to its scores.json."""
    references = {folder / f"{name}.pt": text for texts in jobs.values() for name, text in texts.items()}
    if missing := {file: text for file, text in references.items() if not file.exists()}:
        keep_references(base_name, missing, device)
    for checkpoint, texts in jobs.items():
        model = load(checkpoint, device)
        path = Path(checkpoint, "scores.json")
        scores = json.loads(path.read_text()) if path.exists() else {}
        for name in texts:
            rows = torch.load(folder / f"{name}.pt", map_location=device, weights_only=True, mmap=True)
            kl, nll, agree = torch.cat([_per_token(model, *row) for row in rows], 1).double().mean(1)
            scores[name] = {"kl": kl.item(), "perplexity": nll.exp().item(), "top1": agree.item()}
        path.write_text(json.dumps(scores))
        del model  # or it is still held while the next one loads


def _per_token(model: torch.nn.Module, ids: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """The KL divergence, negative log-likelihood and top-1 agreement at each position of one row: `[3, tokens - 1]`."""
    actual = model(ids).logits[0, :-1].log_softmax(-1)
    kl = (expected.exp() * (expected - actual)).sum(-1)
    return torch.stack([kl, -actual.gather(1, ids[0, 1:, None])[:, 0], actual.argmax(-1) == expected.argmax(-1)])


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3]), *sys.argv[4:])
