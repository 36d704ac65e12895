#!/bin/sh
# Runs the loading tests on the oldest transformers that setup.cfg allows, and on the newest.
# Usage: tests/loading/across_versions.sh PYTHON [PYTEST ARGUMENTS]
# Each release goes into build/, ahead of the environment of PYTHON, which is left as it is.
set -eu
python=$1
shift
range=$(sed -n 's/^ *\(transformers>=.*\)/\1/p' setup.cfg)
oldest=$(echo "$range" | sed 's/>=\([0-9.]*\).*/==\1/')
pip="$python -m pip install --quiet --disable-pip-version-check"

for wanted in "$oldest" "$range"; do
    folder=build/transformers
    rm -rf $folder
    # Its own dependencies come along, since their ranges differ between releases. torch is not among them.
    $pip --target $folder "$wanted"
    export PYTHONPATH="$PWD/$folder"
    $python -c "import transformers; print('transformers', transformers.__version__)"
    $python -m pytest -q tests/loading tests/nn tests/formats "$@"
    unset PYTHONPATH
done
