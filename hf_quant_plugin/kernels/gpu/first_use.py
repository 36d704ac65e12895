"""The first-use check: a method runs on a device only after it has matched the reference there."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from hf_quant_plugin.errors import FallbackWarning
from hf_quant_plugin.kernels.gpu import launch
from hf_quant_plugin.kernels.gpu.product import Method, TritonProduct
from hf_quant_plugin.kernels.reference import full_precision

#: Whether each compiled program has matched the reference. Layers of one scheme and shape share an entry.
verdicts: dict[tuple[Any, ...], bool] = {}


def first_trusted(
    product: TritonProduct,
    methods: Iterable[Method],
    dtypes: tuple[torch.dtype, torch.dtype | None],
    trial: Callable[[Method], tuple[Tensor, Tensor]],
) -> Method | None:
    """The first of `methods` that matches the reference on this device, or None. Each method is checked only once.

    `trial` returns a method's result and the reference's. `dtypes` are those of the input and of the bias. During a
    CUDA graph capture no check can run, so unchecked methods are passed over.
    """
    for method in methods:
        key = product.key, method, dtypes
        verdict = verdicts.get(key)
        if verdict is None:
            if launch.is_capturing(product.device):
                problem: str | None = "was not checked before the CUDA graph capture. Run the same shapes once before"
            else:
                problem = run_trial(product, method, dtypes[0], trial)
                verdict = verdicts[key] = problem is None
            if problem:
                message = f"A slower kernel stands in for the GPU's {method.name} of {product.scheme}, which {problem}."
                warnings.warn(message, FallbackWarning, stacklevel=2)
        if verdict:
            return method
    return None


def run_trial(
    product: TritonProduct, method: Method, dtype: torch.dtype, trial: Callable[[Method], tuple[Tensor, Tensor]]
) -> str | None:
    """Run a method's trial, and return how it failed or differed from the reference, or None if it passed."""
    try:
        with full_precision(product.device), torch.no_grad():
            actual, expected = trial(method)
            error = float(((actual.float() - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)).max())
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # Triton's errors share no base class
        return f"failed ({type(failure).__name__}: {str(failure)[:200]})"
    return None if error <= max(2e-3, 2 * torch.finfo(dtype).eps) else f"differs from the reference by {error:.1e}"


def trial_input(tokens: int, product: TritonProduct, dtype: torch.dtype) -> Tensor:
    """The input of a first-use check: random tokens, of which the third is all zeros.

    The tokens differ in magnitude, so that a kernel which applies one token's scale to another fails.
    """
    noise = torch.randn(tokens, product.format.K, generator=torch.Generator("cpu").manual_seed(0), device="cpu")
    noise[2:3] = 0
    return (noise * (1 + torch.arange(tokens, device="cpu")[:, None] % 3) / 2).to(product.device, dtype)
