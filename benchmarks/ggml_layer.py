"""One Linear in llama.cpp's own CPU code, called through the ggml libraries that llama-cpp-python installs."""

import ctypes
import importlib.util
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np

#: GGML's number for each type that can be timed.
TYPES = {"Q2_K": 10, "Q3_K": 11, "IQ4_XS": 23, "IQ4_NL": 20, "Q4_0": 2, "Q4_K": 12, "Q4_1": 3}
TYPES |= {"Q5_0": 6, "Q5_K": 13, "Q5_1": 7, "Q6_K": 14, "Q8_0": 8}
_F32 = 0
#: The weight repeats this many rows, since quantizing is slow and the values do not matter.
_DISTINCT_ROWS = 8


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


#: The result type and the argument types of each function that is used, by its name after "ggml_".
_SIGNATURES = {
    "init": (c_void_p, _InitParams),
    "log_set": (None, c_void_p, c_void_p),
    "free": (None, c_void_p),
    "row_size": (c_size_t, c_int, c_int64),
    "quantize_chunk": (c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p),
    "new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "backend_cpu_init": (c_void_p,),
    "backend_cpu_reg": (c_void_p,),
    "backend_cpu_buffer_type": (c_void_p,),
    "backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "backend_get_device": (c_void_p, c_void_p),
    "backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "backend_buffer_free": (None, c_void_p),
    "backend_supports_op": (c_bool, c_void_p, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
}


def is_installed() -> bool:
    """Whether llama-cpp-python can be imported."""
    return importlib.util.find_spec("llama_cpp") is not None


@cache
def _ggml() -> SimpleNamespace:
    """The functions of `_SIGNATURES`, and a CPU `backend`. The library's log is turned off."""
    folder = Path(importlib.util.find_spec("llama_cpp").origin).parent / "lib"
    # A library's handle also finds the symbols of its dependencies.
    library = ctypes.CDLL(str(min(folder.glob("*ggml-cpu*"))))
    ggml = SimpleNamespace()
    for name, (result, *arguments) in _SIGNATURES.items():
        setattr(ggml, name, ctypes.CFUNCTYPE(result, *arguments)((f"ggml_{name}", library)))
    ggml.quiet = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda level, text, data: None)
    ggml.log_set(ggml.quiet, None)
    ggml.backend = ggml.backend_cpu_init()
    return ggml


def _buffer_types() -> list[int]:
    """The kinds of memory for weights, in llama.cpp's order of preference. The first ones repack the weights."""
    ggml = _ggml()
    address = ggml.backend_reg_get_proc_address(ggml.backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts")
    listed = ctypes.CFUNCTYPE(POINTER(c_void_p), c_void_p)(address)(ggml.backend_get_device(ggml.backend))
    found = []
    while listed[len(found)]:
        found.append(listed[len(found)])
    return [*found, ggml.backend_cpu_buffer_type()]


class GgmlLinear:
    """A random `[rows, columns]` weight of one type, held as llama.cpp holds it, and multiplied on one thread.

    `close` frees its memory.
    """

    def __init__(self, name: str, rows: int, columns: int) -> None:
        ggml, kind = _ggml(), TYPES[name]
        ggml.backend_cpu_set_n_threads(ggml.backend, 1)
        self._columns = columns
        self._owned: list[tuple[int, int]] = []
        self._graphs: dict[int, int] = {}
        for buffer_type in _buffer_types():
            self.close()
            context = ggml.init(_InitParams(1 << 20, None, True))
            self._weight = ggml.new_tensor_2d(context, kind, columns, rows)
            self._allocate(context, buffer_type)
            trial = ggml.mul_mat(context, self._weight, ggml.new_tensor_2d(context, _F32, columns, 1))
            if ggml.backend_supports_op(ggml.backend, trial):
                break
        values = np.random.default_rng(0).normal(0, 0.01, (_DISTINCT_ROWS, columns)).astype(np.float32)
        blocks = np.empty((_DISTINCT_ROWS, ggml.row_size(kind, columns)), np.uint8)
        ggml.quantize_chunk(kind, values.ctypes.data, blocks.ctypes.data, 0, _DISTINCT_ROWS, columns, None)
        blocks = np.resize(blocks, (rows, blocks.shape[1]))
        ggml.backend_tensor_set(self._weight, blocks.ctypes.data, 0, blocks.nbytes)

    def _allocate(self, context: int, buffer_type: int) -> None:
        self._owned.append((context, _ggml().backend_alloc_ctx_tensors_from_buft(context, buffer_type)))

    def __call__(self, tokens: int) -> None:
        """Multiply this many random tokens by the weight. The first call with a count also builds its graph."""
        ggml = _ggml()
        if tokens not in self._graphs:
            context = ggml.init(_InitParams(1 << 20, None, True))
            x = ggml.new_tensor_2d(context, _F32, self._columns, tokens)
            self._graphs[tokens] = ggml.new_graph(context)
            ggml.build_forward_expand(self._graphs[tokens], ggml.mul_mat(context, self._weight, x))
            self._allocate(context, ggml.backend_cpu_buffer_type())
            values = np.random.default_rng(0).standard_normal((tokens, self._columns), np.float32)
            ggml.backend_tensor_set(x, values.ctypes.data, 0, values.nbytes)
        if ggml.backend_graph_compute(ggml.backend, self._graphs[tokens]):
            raise RuntimeError("ggml could not compute the product.")

    def close(self) -> None:
        """Free the weight and the graphs."""
        while self._owned:
            context, buffer = self._owned.pop()
            _ggml().backend_buffer_free(buffer)
            _ggml().free(context)
        self._graphs.clear()
