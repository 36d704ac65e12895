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

#: Whether a configuration has matched the reference. Layers of one scheme and shape share it.
verdicts: dict[tuple[Any, ...], bool] = {}


def first_trusted(
    product: TritonProduct,
    methods: Iterable[Method],
    dtypes: tuple[torch.dtype, torch.dtype | None],
    trial: Callable[[Method], tuple[Tensor, Tensor]],
) -> Method | None:
    """The first method that has passed, or passes now. `trial` gives a method's result and the reference's.

    `dtypes` are the input's and the bias's. During a CUDA graph capture, unchecked methods are passed over.
    """
    for method in methods:
        if (verdict := verdicts.get(key := (product.key, method, dtypes))) is None:
            if launch.is_capturing(product.device):
                problem: str | None = "was not checked before the CUDA graph capture. Run the same shapes once before"
            else:
                problem = _problem(product, method, dtypes[0], trial)
                verdict = verdicts[key] = problem is None
            if problem:
                message = f"A slower kernel stands in for the GPU's {method.name} of {product.scheme}, which {problem}."
                warnings.warn(message, FallbackWarning, stacklevel=2)
        if verdict:
            return method
    return None


def _problem(
    product: TritonProduct, method: Method, dtype: torch.dtype, trial: Callable[[Method], tuple[Tensor, Tensor]]
) -> str | None:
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
    """Random tokens of different sizes, so that one's scale cannot pass for another's. The third is all zeros."""
    noise = torch.randn(tokens, product.format.K, generator=torch.Generator("cpu").manual_seed(0), device="cpu")
    noise[2:3] = 0
    return (noise * (1 + torch.arange(tokens, device="cpu")[:, None] % 3) / 2).to(product.device, dtype)
