#!/usr/bin/env bash
# Installs the MCP software that the tests run against into .tools/. Needs uv, and Node 24 or micromamba.
# Each part is installed again only when its command changes.
set -euo pipefail
mkdir -p "$(dirname "$0")/../.tools"
cd "$(dirname "$0")/../.tools"
export PATH="$PWD/node/bin:$PATH"

part() {
    local name=$1
    shift
    local recipe
    recipe="$(declare -f "$1") $*"
    [[ -f $name/.installed && $(<"$name/.installed") == "$recipe" ]] && return
    echo "Installing $name"
    rm -rf "$name"
    "$1" "$name" "${@:2}"
    echo "$recipe" >"$name/.installed"
}

node_24() {
    if node -e 'process.exit(parseInt(process.versions.node) < 24 ? 1 : 0)' 2>/dev/null; then
        mkdir -p "$1/bin"
        ln -s "$(node -p process.execPath)" "$(command -v npm)" "$1/bin/"
    else
        micromamba create --quiet --yes --prefix "$PWD/$1" --channel conda-forge 'nodejs>=24' >/dev/null
    fi
    hash -r
}

npm_packages() {
    mkdir "$1"
    npm install --silent --no-audit --no-fund --ignore-scripts --prefix "$1" "${@:2}"
}

python_packages() {
    uv venv --quiet --no-project "$1"
    uv pip install --quiet --compile-bytecode --python "$1" "${@:2}"
}

# The server that the conformance suite is written for ships only in the SDK's source distribution.
reference_server() {
    python_packages "$1" "mcp==$2"
    uvx --quiet pip download --quiet --no-deps --no-binary mcp --dest "$1" "mcp==$2"
    tar -xzf "$1/mcp-$2.tar.gz" -C "$1"
    uv pip install --quiet --no-sources --python "$1" "mcp==$2" "./$1/mcp-$2/examples/servers/everything-server"
}

part node node_24
part npm npm_packages \
    @modelcontextprotocol/conformance@0.2.0-alpha.12 \
    @modelcontextprotocol/server-everything@2026.8.31
part reference reference_server 2.3.0

# The last Python SDK whose newest revision is the one named. The project's own environment has 2026-07-28.
# With a later anyio, the servers of the two oldest crash when a session is deleted.
of_their_time=('pydantic<2.12' 'pydantic-settings<2.11' 'anyio<4.10')
part sdk-2024-11-05 python_packages mcp==1.8.1 "${of_their_time[@]}"
part sdk-2025-03-26 python_packages mcp==1.9.4 "${of_their_time[@]}"
part sdk-2025-06-18 python_packages mcp==1.22.0
part sdk-2025-11-25 python_packages mcp==1.30.0
part oidc npm_packages oidc-provider@9.16.1
part signin-clients npm_packages @modelcontextprotocol/client@2.6.0 mcp-remote@0.18.3
# The real Milvus server, as its makers package it.
part milvus python_packages milvus==2.3.5

conda_packages() {
    micromamba create --quiet --yes --prefix "$PWD/$1" --channel conda-forge "${@:2}" >/dev/null
}

part deploy conda_packages kubernetes-helm docker-compose prometheus
part grpcurl conda_packages grpcurl

# Agent frameworks, which differ in what they show the model. LangChain's adapter needs an older MCP SDK.
part agents python_packages 'pydantic-ai-slim[mcp]==2.85.0' openai-agents==0.30.0
part langchain python_packages langchain==1.7.1 langchain-mcp-adapters==0.3.2

# A server with tasks, and MCP Apps' own package with a bundler for its browser side.
part fastmcp python_packages 'fastmcp[tasks]==4.2.10'
part apps npm_packages @modelcontextprotocol/{ext-apps@2.2.0,client@2.6.0,server@2.6.0} esbuild@0.25.12

# They lint and type-check the console's JavaScript.
part js-checks npm_packages @biomejs/biome@2.6.9 typescript@7.0.2
# The types of the Vue release that trame-client ships.
part vue-types npm_packages vue@3.5.13
