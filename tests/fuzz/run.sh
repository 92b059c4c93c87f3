#!/bin/bash
# Builds each fuzzer with clang and runs it briefly, from a fixed seed.
#
#   tests/fuzz/run.sh FOLDER [LIBFUZZER_FLAG...]
#
# FOLDER gets the programs, their corpora and any input that fails. For a long run, add
# -runs=-1 -max_total_time=600.
set -euo pipefail
out=$(realpath -m "${1:?usage: tests/fuzz/run.sh FOLDER [LIBFUZZER_FLAG...]}")
shift
cd "$(dirname "$0")/../.."
root=$PWD

sources=(
    common/{alloc,model_folder,status}.c
    daemon/api/prompt.c
    daemon/http/{errors,fields,parse*}.c
    daemon/text/*.c
    tests/fuzz/support.c
    worker/model/safetensors.c
)
compile=(clang -std=gnu11 -O1 -gline-tables-only -D_GNU_SOURCE -I"$root"
    "-fsanitize=fuzzer,address,undefined" -fno-sanitize-recover=all)

mkdir -p "$out/objects"
(cd "$out/objects" && "${compile[@]}" -c "${sources[@]/#/$root/}")

for source in tests/fuzz/fuzz_*.c; do
    name=$(basename "$source" .c)
    name=${name#fuzz_}
    "${compile[@]}" "$source" "$out"/objects/*.o -ljansson -lcrypto -lm -o "$out/$name"
    mkdir -p "$out/$name.corpus"
    "$out/$name" -seed=1 -runs=30000 -max_len=2048 -timeout=60 -artifact_prefix="$out/$name." \
        "$@" "$out/$name.corpus" "tests/fuzz/seeds/$name"
done
