#!/usr/bin/env bash
# Lints and type-checks the console's JavaScript, with the tools that install_test_tools.sh installs.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH="$PWD/.venv/bin:$PWD/.tools/js-checks/node_modules/.bin:$PWD/.tools/node/bin:$PATH"
biome ci --error-on-warnings
python scripts/generate_console_types.py
tsc --project controlplane/console
