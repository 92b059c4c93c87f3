#!/bin/bash
# Checks formatting, lint and types. Takes a build folder made with -DDELTAD_TESTS=ON.
set -euo pipefail
build=$(realpath "$1")
cd "$(dirname "$0")/.."

files() {
    git ls-files -z --cached --others --exclude-standard -- "$@"
}

# Versions differ in what they want, so one is named that Debian and Ubuntu both have.
files '*.c' '*.h' '*.cu' '*.cuh' | xargs -0 clang-format-14 --dry-run --Werror
files '*.c' | xargs -0 -n 1 -P "$(nproc)" clang-tidy-14 -p "$build" --quiet 2>&1 |
    sed '/^[0-9]* warnings\? generated\.$/d'
files '*.sh' .ci/run | xargs -0 shellcheck
ruff check --quiet .
ruff format --quiet --check .
files '*.py' ':!tests' | xargs -0 mypy --strict --ignore-missing-imports --no-error-summary
