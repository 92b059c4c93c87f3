#!/bin/bash
# Fails if one of these programs links CUDA, NCCL, UCX or verbs, as a shared library or a static one.
set -euo pipefail

for program in "$@"; do
    names=$(ldd "$program" && nm --just-symbols "$program")
    found=$(awk '
        $1 ~ /^lib(cuda|cublas|nccl|uc[mpst][.]|ibverbs)/ { print "  " $1 }
        $1 ~ /^(cuda[A-Z]|cublas|nccl[A-Z]|uc[mpst]_|ibv_)/ { print "  " $1 }
    ' <<<"$names")
    if [[ -n $found ]]; then
        printf '%s links:\n%s\n' "$program" "$found"
        exit 1
    fi
done
