#!/usr/bin/env bash
# Installs the project and its development tools into .venv, at the versions in constraints.txt.
# Needs only Python 3.11 or newer. Arguments go to `uv pip install`, such as --all-extras.
set -euo pipefail
cd "$(dirname "$0")/.."
[[ -x .venv/bin/python ]] || python3 -m venv .venv
if [[ ! -x .venv/bin/uv ]]; then
    .venv/bin/python -m ensurepip >/dev/null
    .venv/bin/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt uv
fi
.venv/bin/uv pip install --quiet --compile-bytecode --python .venv --constraint constraints.txt \
    --editable . --requirements pyproject.toml --group dev "$@"
