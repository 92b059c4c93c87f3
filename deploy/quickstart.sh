#!/bin/bash
# Installs what is missing, builds, and has a prefill and a decode worker answer one prompt
# with the demo model. It uses the GPU if there is one and nvcc is found.
#
#   deploy/quickstart.sh [BIN_FOLDER]    with a folder, it uses the programs that are there
set -euo pipefail
bin=${1:+$(realpath "$1")}
cd "$(dirname "$0")/.."

readonly START_SECONDS=120

step() {
    printf '\n== %s\n' "$*"
}

if [[ -z $bin ]]; then
    step "Installing what is missing"
    deploy/install-deps.sh
    step "Building"
    cmake -S . -B build --log-level=WARNING >/dev/null
    cmake --build build --parallel "$(nproc)" --target deltad deltad-worker deltactl |
        sed -un 's/.*Built target/built/p; /error:/p'
    bin=$PWD/build/bin
fi

scratch=$(mktemp -d)
server=
stop() {
    if [[ -n $server ]]; then
        kill "$server" 2>/dev/null || true
        wait "$server" || true
    fi
    rm -rf "$scratch"
}
trap stop EXIT

fail() {
    cat "$scratch/log" >&2
    echo "quickstart: $*" >&2
    exit 1
}

deltactl() {
    "$bin/deltactl" --server "unix:$scratch/grpc" "$@"
}

step "Starting a coordinator, a prefill worker and a decode worker"
"$bin/deltad" serve --model demo/model --prefill 1 --decode 1 --cache-bytes 1G \
    --grpc "unix:$scratch/grpc" --http 127.0.0.1:0 >"$scratch/log" 2>&1 &
server=$!

deadline=$((SECONDS + START_SECONDS))
until [[ $(deltactl workers --json 2>/dev/null | grep -c '"state": "ready"') == 2 ]]; do
    kill -0 "$server" 2>/dev/null || fail "the server stopped; its log is above"
    ((SECONDS < deadline)) || fail "the workers were not ready in $START_SECONDS s"
    sleep 0.2
done
deltactl workers

step "The prompt is demo/story.txt: $(wc -w <demo/story.txt) words, with these facts near the start"
grep --only-matching --max-count=1 'The code for [^.]*\.' demo/story.txt
echo "..."
tail --lines=1 demo/story.txt

step "The demo model's answer. The worker that writes it never read the prompt, only its state."
deltactl generate --timings --temperature 0 --max-tokens 32 --file demo/story.txt ||
    fail "the request failed"

step "Stopping. To serve a real checkpoint: $bin/deltad serve --model DIR"
