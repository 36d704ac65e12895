#!/bin/sh
# Usage: install.sh PYTHON FOLDER
# Make an environment with the plugin, pytest, and vLLM's own wheel without the packages that need CUDA.
set -eu
vllm=0.35.0
torchvision='0.28.*'
cuda_only='^(torch|PyNvVideo|flashinfer|apache-tvm|tilelang|nvidia|nvtx|fastsafetensors|instanttensor|quack|tokenspeed|humming)'

"$1" -m venv "$2"
python=$2/bin/python
install() {
    "$python" -m pip install --quiet --no-compile --disable-pip-version-check --no-warn-conflicts -c constraints-dev.txt "$@"
}

# torch goes first, so that nothing else picks a build for it.
install torch
install --no-deps "vllm==$vllm" "torchvision==$torchvision"
"$python" -c 'from importlib.metadata import requires; print(*requires("vllm"), sep="\n")' |
    grep -v 'extra ==' | grep -viE "$cuda_only" >"$2/requirements.txt"
install -r "$2/requirements.txt" -e . pytest
