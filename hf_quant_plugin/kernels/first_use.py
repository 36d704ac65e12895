"""The first-use check: a method runs on an accelerator only after it has matched the reference there."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from hf_quant_plugin.errors import FallbackWarning
from hf_quant_plugin.formats.scheme import Scheme
from hf_quant_plugin.kernels.c_layer import FLOAT_DTYPES
from hf_quant_plugin.kernels.native import PLAIN_TYPES, is_traced
from hf_quant_plugin.kernels.reference import ReferenceKernel, full_precision, warn_of_reference
from hf_quant_plugin.utils.memory import is_out_of_memory

#: Whether each method has matched the reference. Layers of one scheme and shape share an entry.
verdicts: dict[tuple[Any, ...], bool] = {}


class Product(Protocol):
    """The ways to compute `x @ weight.T + bias` for one layer on an accelerator, with no first-use check.

    A method is any hashable object with a `name`, and with `trial_tokens`, the number of tokens in its check.
    """

    scheme: Scheme
    device: torch.device
    #: The weight's shape, `(N, K)`.
    shape: tuple[int, int]
    #: Products with equal keys run the same code.
    key: str

    def methods(self, tokens: int, dtype: torch.dtype) -> Sequence[Any]:
        """The methods that can multiply this many tokens of `dtype`, best first."""

    def run(self, method: Any, x: Tensor, bias: Tensor | None) -> Tensor:
        """Multiply an input `[M, K]` by the given method, and return `[M, N]`."""

    def is_capturing(self) -> bool:
        """Whether a graph is being recorded on the device, so that nothing may wait for it."""


class CheckedKernel:
    """A `Kernel` that takes the best method of its product that has passed the check, or else the reference."""

    joins_experts = False
    #: The name that `print(model)` shows while the product's methods run.
    own_name: str
    #: Numbers of tokens that between them reach every method.
    token_counts: tuple[int, ...]
    product: Product

    def __init__(self, scheme: Scheme, tensors: Mapping[str, Tensor], quantize_activations: bool) -> None:
        self.reference = ReferenceKernel(scheme, tensors, quantize_activations)
        self._fell_back = False

    @property
    def name(self) -> str:
        """The kernel's own name, or "reference" if no method could take the last call."""
        return ReferenceKernel.name if self._fell_back else self.own_name

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        device = self.product.device
        rows, columns = self.product.shape
        if not is_readable(x):
            return self.reference(x, bias)
        if x.device != device or x.shape[-1] != columns:
            raise RuntimeError(f"Expected [..., {columns}] on {device}, got {list(x.shape)} on {x.device}.")
        if bias is not None and (bias.device, bias.shape) != (device, (rows,)):
            raise RuntimeError(f"Expected a bias of [{rows}] on {device}, got {list(bias.shape)}.")
        method = self._method(x.numel() // columns, x.dtype, bias)
        return self.reference(x, bias) if method is None else self._run(method, x, bias)

    def _run(self, method: Any, x: Tensor, bias: Tensor | None) -> Tensor:
        """Multiply a valid input `[..., K]` by a method that has passed its check."""
        rows, columns = self.product.shape
        return self.product.run(method, x.reshape(-1, columns), bias).view(*x.shape[:-1], rows)

    def check(self, dtype: torch.dtype, bias: Tensor | None) -> None:
        """Run the first-use checks now, for inputs of `dtype` and every number of tokens."""
        if dtype in FLOAT_DTYPES:
            for tokens in self.token_counts:
                self._method(tokens, dtype, bias)

    def _method(self, tokens: int, dtype: torch.dtype, bias: Tensor | None) -> Any:
        """The best method for this many tokens that has passed its check, or None if the reference has to run."""
        method = self._first_trusted(self.product.methods(tokens, dtype), dtype, bias)
        if method is None:
            warn_of_reference(f"no GPU kernel for {self.product.scheme} and {dtype} has passed its check")
        self._fell_back = method is None
        return method

    def _first_trusted(self, methods: Iterable[Any], dtype: torch.dtype, bias: Tensor | None) -> Any:
        def trial(method: Any) -> tuple[Tensor, Tensor]:
            x = trial_input(method.trial_tokens, self.product, dtype)
            return self.product.run(method, x, bias), self.reference(x.float(), bias)

        return first_trusted(self.product, methods, (dtype, None if bias is None else bias.dtype), trial)


def is_readable(x: Tensor) -> bool:
    """Whether an accelerator's own kernels can take the input `x`."""
    return type(x) in PLAIN_TYPES and not is_traced() and x.dtype in FLOAT_DTYPES and x.numel() > 0


def first_trusted(
    product: Product,
    methods: Iterable[Any],
    dtypes: tuple[torch.dtype, torch.dtype | None],
    trial: Callable[[Any], tuple[Tensor, Tensor]],
) -> Any:
    """The first of `methods` that matches the reference on this device, or None. Each method is checked only once.

    `trial` returns a method's result and the reference's. `dtypes` are those of the input and of the bias. During a
    CUDA graph capture no check can run, so unchecked methods are passed over.
    """
    for method in methods:
        key = product.key, method, dtypes
        verdict = verdicts.get(key)
        if verdict is None:
            if product.is_capturing():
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
    product: Product, method: Any, dtype: torch.dtype, trial: Callable[[Any], tuple[Tensor, Tensor]]
) -> str | None:
    """Run a method's trial, and return how it failed or differed from the reference, or None if it passed."""
    try:
        with full_precision(product.device), torch.no_grad():
            actual, expected = trial(method)
            error = float(((actual.float() - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)).max())
    except Exception as failure:  # Triton's errors share no base class
        if is_out_of_memory(failure):
            raise
        return f"failed ({type(failure).__name__}: {str(failure)[:200]})"
    return None if error <= max(2e-3, 2 * torch.finfo(dtype).eps) else f"differs from the reference by {error:.1e}"


def trial_input(tokens: int, product: Product, dtype: torch.dtype) -> Tensor:
    """The input of a first-use check: random tokens, of which the third is all zeros.

    The tokens differ in magnitude, so that a kernel which applies one token's scale to another fails.
    """
    generator = torch.Generator("cpu").manual_seed(0)
    noise = torch.randn(tokens, product.shape[1], generator=generator, dtype=torch.float32, device="cpu")
    noise[2:3] = 0
    return (noise * (1 + torch.arange(tokens, device="cpu")[:, None] % 3) / 2).to(product.device, dtype)
