#!/usr/bin/env bash
# Runs the tests. Those that need a program which is not installed skip, and say which.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
export PATH="$PWD/.venv/bin:$PWD/.tools/grpcurl/bin:$PATH"
exec pytest --numprocesses 3 --dist loadscope "$@"
