#!/bin/sh
# Usage: install.sh PYTHON FOLDER
# Make an environment in which each requirement of the plugin is at its lower bound in setup.cfg.
# torch is the release of constraints-dev.txt, since PyPI's builds take gigabytes. OLDEST_TORCH=1 takes its bound too.
set -eu
"$1" -m venv --clear "$2"
python=$2/bin/python
bounds=$2/bounds.txt

sed -n 's/^ *\([a-z_-]*\)>=\([0-9.]*\).*/\1==\2/p' setup.cfg | grep -v '^compressed-tensors' | sort -u >"$bounds"
if [ -z "${OLDEST_TORCH:-}" ]; then
    grep -v '^torch==' "$bounds" | cat - constraints-dev.txt >"$bounds.new"
    mv "$bounds.new" "$bounds"
fi
install() {
    "$python" -m pip install --quiet --no-compile --disable-pip-version-check -c "$bounds" "$@"
}

# torch goes first, so that nothing else picks a build for it.
install torch
install -e '.[gguf]' compressed-tensors hypothesis peft pytest pytest-xdist sentence-transformers
