"""The C extension. Everything else is in setup.cfg."""

import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCES = Path("hf_quant_plugin/kernels/csrc")
#: Zig's name for each platform of Python on Windows.
WINDOWS_TARGETS = {"win-amd64": "x86_64-windows-gnu", "win-arm64": "aarch64-windows-gnu"}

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


def zig_command(target: str, include: Path, link: list[str], output: Path) -> list[str]:
    """The command that builds the extension for a target with the Clang in the ziglang package.

    `include` is the folder of Python.h, and `link` says how Python's symbols are found.
    """
    macros = [f"-D{name}={value}" for name, value in native.define_macros]
    options = ["-target", target, "-shared", *native.extra_compile_args, *macros, f"-I{include}"]
    return [sys.executable, "-m", "ziglang", "cc", *options, *native.sources, *link, "-o", str(output)]


class BuildExtension(build_ext):
    """setuptools' command, except on Windows. MSVC lacks the vector extensions that the kernels are written in."""

    def build_extension(self, ext: Extension) -> None:
        target = WINDOWS_TARGETS.get(sysconfig.get_platform())
        if target is None:
            super().build_extension(ext)
            return
        output = Path(self.get_ext_fullpath(ext.name))
        # The linker writes an import library beside its output, which must stay out of the wheel.
        built = Path(self.build_temp, output.name)
        for path in (output, built):
            path.parent.mkdir(parents=True, exist_ok=True)
        library = Path(sys.base_prefix, "libs", "python3.lib")
        if subprocess.run(zig_command(target, Path(sysconfig.get_path("include")), [str(library)], built)).returncode:
            raise CompileError("ziglang could not build the C extension")
        self.copy_file(str(built), str(output))


if __name__ == "__main__":
    setup(
        ext_modules=[native],
        cmdclass={"build_ext": BuildExtension},
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
    )
