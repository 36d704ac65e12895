"""torch's own quantized products as layers with random weights, to time beside ours."""

import torch
from torch import Tensor, nn

FP8 = torch.float8_e4m3fn


class Int4(nn.Module):
    """A Linear on torch's int4 product, in groups of 128. That product has a weight layout of its own."""

    def __init__(self, rows: int, columns: int, device: str) -> None:
        super().__init__()
        if device == "cpu":
            codes = torch.randint(0, 16, (rows, columns), dtype=torch.int32)
            self.codes = nn.Buffer(torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1))
        else:
            pairs = torch.randint(0, 256, (rows, columns // 2), dtype=torch.uint8, device=device)
            self.codes = nn.Buffer(torch.ops.aten._convert_weight_to_int4pack(pairs, 8))
        self.grid = nn.Buffer(torch.full((columns // 128, rows, 2), 1e-3, dtype=torch.bfloat16, device=device))

    def forward(self, x: Tensor) -> Tensor:
        product = torch.ops.aten._weight_int4pack_mm_for_cpu if x.is_cpu else torch.ops.aten._weight_int4pack_mm
        return product(x.flatten(0, -2), self.codes, 128, self.grid).unflatten(0, x.shape[:-1])


class Int8(nn.Module):
    """A layer that runs only `torch._int_mm`, on inputs that are already quantized. That needs at least 17 rows."""

    def __init__(self, rows: int, columns: int, device: str) -> None:
        super().__init__()
        self.codes = nn.Buffer(torch.randint(-128, 128, (rows, columns), dtype=torch.int8, device=device))

    def arguments(self, x: Tensor) -> list[Tensor]:
        """The arguments of `forward` for the input `x`. Making them is not timed."""
        return [nn.functional.pad((30 * x).to(torch.int8), (0, 0, 0, max(32 - len(x), 0)))]

    def forward(self, x: Tensor) -> Tensor:
        return torch._int_mm(x, self.codes.T)


class Fp8(nn.Module):
    """A layer that runs only `torch._scaled_mm`, with a scale for each row, on inputs that are already quantized."""

    def __init__(self, rows: int, columns: int, device: str) -> None:
        super().__init__()
        self.codes = nn.Buffer(torch.randn(rows, columns, device=device).to(FP8))
        self.scales = nn.Buffer(torch.ones(1, rows, device=device))

    def arguments(self, x: Tensor) -> list[Tensor]:
        """The arguments of `forward` for the input `x`. Making them is not timed."""
        return [x.to(FP8), torch.ones(len(x), 1, device=x.device)]

    def forward(self, x: Tensor, token_scales: Tensor) -> Tensor:
        return torch._scaled_mm(x, self.codes.T, token_scales, self.scales, out_dtype=torch.bfloat16)


PEERS = {"torch int4": Int4, "torch._int_mm alone": Int8, "torch._scaled_mm alone": Fp8}
