#!/bin/bash
# What test_rdma.py runs in the virtual machine. It only records; the test judges.
#
#   rdma_guest.sh BUILD FOLDER    FOLDER has the model, and takes the records
set -euo pipefail
bin=$1/bin
cd "$2"

# Soft-RoCE's loopback gives datagrams a destination that UCX would drop.
export UCX_UD_ETH_DGID_CHECK=n
# The programs run as nobody, with ptrace forbidden: as siblings do on a hardened host.
echo 3 >/proc/sys/kernel/yama/ptrace_scope
export ASAN_OPTIONS=detect_leaks=0 # That check needs ptrace.
chmod a+rw /dev/infiniband/*
cp -r "$bin" model /run/
chmod -R a+rX /run/bin /run/model
as_nobody=(setpriv --reuid=65534 --regid=65534 --clear-groups)

deltactl() {
    /run/bin/deltactl --server unix:/var/tmp/grpc "$@"
}

generate() {
    deltactl generate --json --temperature 0 --max-tokens 4 --ignore-eos --token-ids 5,6,7
}

packets() {
    read -r count </sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_pkts
}

serve() {
    "${as_nobody[@]}" /run/bin/deltad serve --model /run/model --prefill 1 --decode 1 \
        --disaggregate-above 0 --no-enable-prefix-caching --max-model-len 256 --max-num-seqs 2 \
        --cache-bytes 48M --worker-timeout 300 --transfer-timeout 15 \
        --grpc unix:/var/tmp/grpc --http 127.0.0.1:0 "${@:2}" 2>"$1.log" &
    server=$!
    until grep -q 'ready: serving' "$1.log"; do
        kill -0 "$server"
        sleep 1
    done
}

stop() {
    kill "$server"
    wait "$server"
}

# A common default, which the staging region alone would just fit.
(ulimit -l 65536 && exec "${as_nobody[@]}" /run/bin/deltad-worker --model /run/model \
    --max-model-len 256 --max-num-seqs 2 --cache-bytes 48M --transport rdma) 2>memlock.log || true

# Without the device, so that even an old UCX has only shared memory.
chmod go= /dev/infiniband/*
serve shm
generate >shm.json
stop
chmod a+rw /dev/infiniband/*

echo 0 >/sys/class/infiniband/rxe0/ports/1/hw_counters/lifespan
# The watch below spins on the other processor, so that it neither waits nor makes these wait.
taskset --cpu-list --pid 0 $$ >/dev/null
serve rdma --transport rdma
packets
echo "$count" >packets
generate >rdma.json
packets
echo "$count" >>packets
rdma resource show qp >queue-pairs
deltactl doctor --prompt-tokens 3 >report

# The source is killed once a tenth of a transfer's packets have come.
mapfile -t counts <packets
source=$(deltactl workers | awk '$2 == "prefill" { print $4 }')
packets
echo "$count" >>packets
goal=$((count + (counts[1] - counts[0]) / 10))
generate >killed.json &
client=$!
taskset --cpu-list --pid 1 $$ >/dev/null
while ((count < goal)); do
    kill -0 "$client"
    packets
done
kill -KILL "$source"
packets
echo "$count" >>packets
wait "$client"
stop
