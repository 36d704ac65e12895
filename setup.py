"""The C extension. Everything else is in setup.cfg."""

from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("hf_quant_plugin/kernels/csrc")

native = Extension(
    "hf_quant_plugin.kernels._native",
    sources=sorted(path.as_posix() for path in SOURCES.glob("*.c")),
    depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    # The kernels unroll by hand what matters; -O3 and debug information only slow the build.
    extra_compile_args=["-std=gnu11", "-O2", "-g0", "-fno-strict-aliasing", "-fvisibility=hidden", "-pthread"],
    extra_link_args=["-pthread"],
    libraries=["m"],
    py_limited_api=True,
    # Without a compiler the package still installs, and warns when it first runs the torch reference.
    optional=True,
)

setup(ext_modules=[native], options={"bdist_wheel": {"py_limited_api": "cp311"}})
