from typing import Any

_Fields = tuple[int, ...]

def plan(isa: str, layer: bytes, /) -> object: ...
def linear(
    plan: object, x: int, x_size: int, x_type: int, bias: int, bias_size: int, bias_type: int, out: int, threads: int, /
) -> None: ...
def normalize(
    isa: str, x: _Fields, weight: _Fields, epsilon: float, offset: float, out: int, threads: int, /
) -> None: ...
def rotate(
    isa: str,
    queries: _Fields,
    keys: _Fields,
    cosines: _Fields,
    sines: _Fields,
    shape: _Fields,
    out: _Fields,
    threads: int,
    /,
) -> None: ...
def attend(
    isa: str,
    queries: _Fields,
    keys: _Fields,
    values: _Fields,
    mask: _Fields,
    shape: _Fields,
    scale: float,
    out: int,
    threads: int,
    /,
) -> None: ...
def quantize_columns(
    isa: str, buffers: tuple[_Fields, ...], shape: _Fields, grid: tuple[float, ...], threads: int, /
) -> None: ...
def read(buffer: Any, threads: int, /) -> int: ...
def instruction_sets() -> tuple[str, ...]: ...
def multiplies_bfloat16() -> bool: ...
def use_openmp(gomp_parallel: int, /) -> None: ...
