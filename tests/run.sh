#!/bin/bash
# Installs what is missing, builds, lints and runs every test. GPU tests run if there is a GPU.
set -euo pipefail
cd "$(dirname "$0")/.."

stage() {
    printf '\n== %s (%d s)\n' "$1" "$SECONDS"
}

build() {
    local folder=$1
    shift
    cmake -S . -B "$folder" -DDELTAD_TESTS=ON -DDELTAD_WERROR=ON "$@" >/dev/null
    cmake --build "$folder" --parallel "$(nproc)" | sed -n '/Built target\|Building\|Linking\|Generating/!p'
}

stage "Installing"
deploy/install-deps.sh --tests
[[ -d .venv ]] || python3 -m venv .venv
.venv/bin/pip install --quiet --disable-pip-version-check --requirement tests/requirements.txt
# Debian does not package these. Without them their tests skip, which CI does not allow.
if command -v micromamba >/dev/null && ! cmp --silent tests/tools.txt .tools/tools.txt; then
    micromamba create --quiet --yes --prefix "$PWD/.tools" --channel conda-forge --file tests/tools.txt
    cp tests/tools.txt .tools/
fi
export PATH=$PWD/.venv/bin:$PATH:$PWD/.tools/bin

stage "Building"
build build
build build-sanitized -DDELTAD_CUDA=OFF -DDELTAD_SANITIZE=address,undefined

stage "Linting"
tests/lint.sh build

stage "Unit tests, under ASan and UBSan"
ctest --test-dir build-sanitized --parallel "$(nproc)" --output-on-failure

stage "Unit tests, as released"
ctest --test-dir build --parallel "$(nproc)" --output-on-failure

stage "End-to-end tests, under ASan and UBSan"
pytest -ra tests --build build-sanitized

stage "The chaos test, under TSan"
build build-threads -DDELTAD_CUDA=OFF -DDELTAD_TESTS=OFF -DDELTAD_SANITIZE=thread
# UCX's memory hooks clash with TSan's, which also cannot see the locks inside gRPC and UCX.
UCX_MEM_EVENTS=no TSAN_OPTIONS=ignore_noninstrumented_modules=1 \
    pytest -ra tests/e2e/test_failover.py::test_chaos --build build-threads
