#!/bin/bash
# Checks formatting, lint and types. Takes a build folder made with -DDELTAD_TESTS=ON.
set -euo pipefail
build=$(realpath "$1")
cd "$(dirname "$0")/.."

files() {
    git ls-files -z --cached --others --exclude-standard -- "$@"
}

tidy() {
    xargs -0 -I{} -P "$(nproc)" "$1" --quiet "${@:2}" 2>&1 | sed '/^[0-9]* warnings\? generated/d'
}

# Versions differ in what they want, so one is named that Debian and Ubuntu both have.
files '*.c' '*.h' '*.cu' '*.cuh' | xargs -0 clang-format-14 --dry-run --Werror
files '*.c' | tidy clang-tidy-14 -p "$build" {}
# CUDA 13 takes a newer clang than the distributions have, and the intrinsics of clang 23's headers.
if command -v nvcc >/dev/null && [[ -x .tools/bin/clang-tidy ]]; then
    cuda=$(dirname "$(realpath "$(command -v nvcc)")")/..
    files '*.cu' | tidy .tools/bin/clang-tidy {} -- -xcuda --cuda-host-only --cuda-path="$cuda" \
        -resource-dir .tools/lib/clang/23 -std=c++20 -I. \
        -isystem "$cuda/include/cccl" -Wno-unknown-cuda-version
fi
files '*.sh' .ci/run | xargs -0 shellcheck
ruff check --quiet .
ruff format --quiet --check .
files '*.py' ':!tests' | xargs -0 mypy --strict --ignore-missing-imports --no-error-summary
