# The commands of the rows. Each runs in a shell of its own, and its last line says what it found.

check_doctor() {
    "$bin/gradmesh" doctor | tee "$TMPDIR/doctor"
    ((PIPESTATUS[0] == 0)) && ! grep -m 1 FAILS "$TMPDIR/doctor" || return 1
    if ! grep -q 'works (card 0)' "$TMPDIR/doctor"; then
        echo "error: no CUDA card works; the log says why"
        return 1
    fi
    sed -n 's/.*\(device 0: .*\), GPU-.*/\1/p' "$TMPDIR/doctor"
}

# run_test BINARY NAME
run_test() {
    local log=$TMPDIR/tests/$2 verdict=failed
    echo "-- $2 starts"
    if timeout --foreground --kill-after 2 "$test_seconds" "$bin/$1" --exact "$2" --nocapture >"$log" 2>&1; then
        verdict=skipped
        ! grep -q ' 1 passed' "$log" || grep -qi -E '(^|\.\.\. )skipped ' "$log" || verdict=passed
    else
        echo "it ended with status $?; 124 and 137 are the limit of $test_seconds s" >>"$log"
        [ "$1" != collectives ] || ! find_refusal "$log" >/dev/null || verdict=skipped
    fi
    echo "$2" >>"$TMPDIR/$verdict"
    printf '== %s: %s in %s s\n%s\n' "$2" $verdict $SECONDS "$(grep -a . "$log")"
    rm "$log"
}

# print_unfinished_tests FOLDER: what the tests of a killed row had written. FOLDER was its TMPDIR.
print_unfinished_tests() {
    local log
    for log in "$1"/tests/*; do
        [ ! -f "$log" ] || printf '== %s: it had not ended\n%s\n' "${log##*/}" "$(grep -a . "$log")"
    done
}

# run_tests BINARY AT_ONCE FILTER…. Each test has a process of its own, since a kernel's fault ruins
# a process's CUDA context, and so that one that hangs holds up no other.
run_tests() {
    local binary=$1 at_once=$2 passed skipped failed
    shift 2
    mkdir "$TMPDIR/tests" && touch "$TMPDIR"/{passed,skipped,failed}
    "$bin/$binary" --list "$@" >"$TMPDIR/list" || return 1
    sed -n 's/: test$//p' "$TMPDIR/list" |
        xargs --no-run-if-empty -n 1 -P "$at_once" bash -c 'run_test "$@"' test "$binary"
    mapfile -t passed <"$TMPDIR/passed"
    mapfile -t skipped <"$TMPDIR/skipped"
    mapfile -t failed <"$TMPDIR/failed"
    local summary="${#passed[@]} tests passed, ${#skipped[@]} SKIPPED"
    if ((${#failed[@]} > 0)); then
        echo "$summary, ${#failed[@]} failed: ${failed[*]}"
        return 1
    elif ((${#passed[@]} + ${#skipped[@]} != $(grep -c ': test$' "$TMPDIR/list"))); then
        echo "$summary, and the others gave no result"
        return 1
    fi
    echo "$summary"
    ((${#passed[@]} > 0)) || return "$SKIPPED_STATUS"
}

# run_nccl_tests FILTER…: one at a time, since jobs that share cards can hold up each other's
# collectives. A test that is refused counts as skipped, which hides no other's failure.
run_nccl_tests() { test_seconds=$nccl_test_seconds NCCL_DEBUG=${NCCL_DEBUG:-WARN} run_tests collectives 1 "$@"; }

in_implicit_order() { NCCL_LAUNCH_ORDER_IMPLICIT=1 "$@"; }

# with_adapter COMMAND…: repeats the command's last line, with the name of WGPU's adapter.
with_adapter() {
    "$@" 2>&1 | tee "$TMPDIR/output"
    local status=${PIPESTATUS[0]}
    echo "$(tail -n 1 "$TMPDIR/output"), on $adapter"
    return $status
}

# on_ranks PLACEMENT ARGUMENT…: runs gradmesh with its ranks on `any` cards, on `one-card`, or as
# `N-hosts` that share a card. NCCL refuses two ranks on a card only if their host ids are equal.
on_ranks() {
    local placement=$1 cards=${CUDA_VISIBLE_DEVICES:-0}
    shift
    case $placement in
        any) "$bin/gradmesh" "$@" ;;
        one-card) CUDA_VISIBLE_DEVICES=${cards%%,*} "$bin/gradmesh" "$@" ;;
        *-hosts)
            CUDA_VISIBLE_DEVICES=${cards%%,*} NCCL_SOCKET_IFNAME=lo NCCL_NET=Socket NCCL_MNNVL_ENABLE=0 \
                "$bin/gradmesh" run --nproc "${placement%-hosts}" -- \
                sh -c 'NCCL_HOSTID=host$RANK exec "$0" "$@"' "$bin/gradmesh" "$@"
            ;;
    esac
}

# find_refusal LOG: the line on which NCCL or the card does not allow two processes on a card.
find_refusal() { grep -a -m 1 -E 'Duplicate GPU detected|CUDA_ERROR_DEVICE_UNAVAILABLE' "$1"; }

# unless_refused COMMAND…: skips the row if it failed with such a line.
unless_refused() {
    NCCL_DEBUG=${NCCL_DEBUG:-WARN} "$@" 2>&1 | tee "$TMPDIR/output"
    local status=${PIPESTATUS[0]}
    if ((status != 0)) && find_refusal "$TMPDIR/output"; then
        return "$SKIPPED_STATUS"
    fi
    return "$status"
}

# check_collectives PLACEMENT BYTES. `gradmesh bench comms` checks each result.
check_collectives() {
    local op latency
    for op in all-reduce all-gather reduce-scatter broadcast; do
        on_ranks "$1" bench comms --comms nccl --op $op --bytes "$2" --seconds 0.05 || return 1
    done
    on_ranks "$1" bench comms --comms nccl --bytes 4 --seconds 0.05 | tee "$TMPDIR/latency"
    ((PIPESTATUS[0] == 0)) && latency=$(grep -a -o '[0-9.]* µs' "$TMPDIR/latency") || return 1
    echo "4 collectives of $2 bytes gave the right values on 2 processes; an all-reduce of 4 bytes takes $latency"
}

# largest_difference KEY: the relative one between two runs' metrics. A value that is null counts as 0.
largest_difference() {
    paste -d , {expected,found}/metrics.jsonl | awk -F "\"$1\":" '
        { off = $2 + 0 > 0 ? ($3 + 0) / ($2 + 0) - 1 : 1; if (off < 0) off = -off; if (off > worst) worst = off }
        END { printf "%.1e\n", NR ? worst : 1 }'
}

# same_losses TOLERANCE PLACEMENT HARDWARE FLAG…: a short run gives the losses of one rank on the
# CPU, and its gradients' norms within ten times the tolerance.
same_losses() {
    local tolerance=$1 placement=$2 hardware=$3 length
    shift 3
    cd "$TMPDIR" && mkdir model || return 1
    # Heads of 64 reach the fused attention.
    echo '{"model_type": "llama", "vocab_size": 256, "hidden_size": 256, "intermediate_size": 128,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}' >model/config.json
    for length in 3 27 12 1 20 8 33; do
        echo "{\"text\": \"$(seq -s ' ' 100 $((100 + length)))\"}"
    done >records.jsonl
    local run=(train --model model --steps 4 --batch-size 2 --seq-len 80 --lr 1e-3 "$@")
    "$bin/gradmesh" "${run[@]}" --device cpu --nproc 1 --out expected || return 1
    on_ranks "$placement" "${run[@]}" $hardware --out found || return 1
    local losses norms
    losses=$(largest_difference loss) && norms=$(largest_difference grad_norm) || return 1
    echo "against the CPU, losses differ by $losses (limit $tolerance) and gradients' norms by $norms"
    awk "BEGIN { exit !($losses <= $tolerance && $norms <= 10 * $tolerance) }"
}

# on_batch COMMAND ARGUMENT…: a command of the bench, on the batch that the card has room for.
on_batch() { "$bin/bench" "$1" --batch-size "$batch_size" "${@:2}"; }

compare_backends() { "$bin/bench" "$@" && echo "its log has the table of cargo bench"; }

export -f check_doctor run_test run_tests run_nccl_tests in_implicit_order with_adapter on_ranks \
    find_refusal unless_refused check_collectives largest_difference same_losses on_batch compare_backends
