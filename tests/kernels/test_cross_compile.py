"""The extension compiles and links for macOS and Windows, by setup.py's own command. Nothing here runs it."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not os.environ.get("HF_QUANT_SLOW_TESTS"), reason="set HF_QUANT_SLOW_TESTS=1")
pytest.importorskip("ziglang")

ROOT = Path(__file__).parents[2]
#: What Python's limited API needs to know of any 64-bit platform. This machine's pyconfig.h has more that is untrue.
PYCONFIG = """
#include <errno.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>
#define HAVE_SSIZE_T 1
#define SIZEOF_INT 4
#define SIZEOF_LONG __SIZEOF_LONG__
#define SIZEOF_LONG_LONG 8
#define SIZEOF_SIZE_T 8
#define SIZEOF_VOID_P 8
#define SIZEOF_WCHAR_T __SIZEOF_WCHAR_T__
#ifdef _WIN32
#define MS_WINDOWS
#define HAVE_DECLSPEC_DLL
#define Py_ENABLE_SHARED 1
#endif
"""


def run(*command):
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace", timeout=3000)
    assert not done.returncode, done.stderr[-4000:]


@pytest.fixture
def build(tmp_path, monkeypatch):
    """A function that builds the extension for a target, and returns the file's bytes."""
    monkeypatch.chdir(ROOT)
    zig_command = runpy.run_path("setup.py")["zig_command"]
    include = shutil.copytree(sysconfig.get_path("include"), tmp_path / "include")
    (include / "pyconfig.h").write_text(PYCONFIG)

    def build(target, link, name):
        run(*zig_command(target, include, link, tmp_path / name))
        return (tmp_path / name).read_bytes()

    return build


def stable_abi():
    """The lines of a .def file for the functions and data that Python's public headers declare."""
    headers = "".join(path.read_text() for path in Path(sysconfig.get_path("include")).glob("*.h"))
    functions = re.findall(r"PyAPI_FUNC\([^)]*\)\s*(?:_Py_NO_RETURN\s+)?(\w+)", headers)
    functions += re.findall(r"\b_Py\w+_SizeT\b", headers)  # Macros give these names to declared functions.
    data = re.findall(r"PyAPI_DATA\([^)]*\)\s*(\w+)", headers)
    return sorted({*functions, *(f"{name} DATA" for name in data)})


def test_windows_x64(build, tmp_path):
    (tmp_path / "python3.def").write_text("\n".join(["LIBRARY python3.dll", "EXPORTS", *stable_abi()]))
    library = tmp_path / "python3.lib"
    run(sys.executable, "-m", "ziglang", "dlltool", "-m", "i386:x86-64", "-d", tmp_path / "python3.def", "-l", library)
    built = build("x86_64-windows-gnu", [str(library)], "_native.pyd")
    assert built.startswith(b"MZ")
    assert b"PyInit__native" in built
    assert b"avx512_bf16" in built
    # It needs no library that Windows and Python lack, such as MinGW's for threads.
    needed = {name.lower() for name in re.findall(rb"[\w-]+\.dll\b", built) if not name.startswith(b"api-ms-win-")}
    assert needed - {b"kernelbase.dll"} == {b"python3.dll", b"kernel32.dll"}


def test_macos_arm64(build):
    built = build("aarch64-macos", ["-Wl,-undefined,dynamic_lookup"], "_native.abi3.so")
    assert built.startswith(bytes.fromhex("cffaedfe0c000001"))  # 64-bit Mach-O for arm64
    assert b"PyInit__native" in built
    assert b"neon_dot" in built
