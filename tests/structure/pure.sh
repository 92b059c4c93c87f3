#!/bin/bash
# Fails if these static libraries use anything but each other and what is listed here, which does
# no I/O, reads no clock and starts no thread. With --logs first, they may write log lines too.
set -euo pipefail

allowed=(
    '(alloc|error|id_map|prefix|tombstones)_.*'
    '(__)?(mem(chr|cmp|cpy|move|set)|str(chr|cmp|len|ncmp)|snprintf)(_chk)?'
    'free|qsort|bsearch|ceil|floor|fmax|fmin|sqrt'
    'deltad__.*|protobuf_c_.*'
    '_GLOBAL_OFFSET_TABLE_|__assert_fail|__stack_chk_(fail|guard)|__(asan|ubsan|tsan)_.*'
)
if [[ $1 == --logs ]]; then
    allowed+=(log_write)
    shift
fi

defined=$(nm --just-symbols --defined-only --extern-only "$@")
used=$(nm --portability --print-file-name --undefined-only "$@")
strangers=$(awk -v defined="${defined//$'\n'/ }" -v allowed="^($(IFS='|' && echo "${allowed[*]}"))$" '
    BEGIN { split(defined, names); for (i in names) ours[names[i]] }
    !($2 in ours) && $2 !~ allowed { sub(".*/", "", $1); print "  " $2 " in " $1 }
' <<<"$used" | sort)

if [[ -n $strangers ]]; then
    printf 'These are not pure, or not yet listed in %s:\n%s\n' "$0" "${strangers//:/}"
    exit 1
fi
