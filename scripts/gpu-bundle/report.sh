# The table of rows, and the archive of results. The archive is written again at every change, so
# it is there however the run ends.

# The status of a check that tested nothing, as in Automake.
export SKIPPED_STATUS=77
declare -A verdicts times details

# start_report FOLDER
start_report() {
    local name title
    title=gpu-check-$(date -u +%Y%m%d-%H%M%S)-$$
    results=$scratch/$title archive=$1/$title.tar.gz
    mkdir -p "$results"/{logs,profiles}
    for name in "${names[@]}"; do
        verdicts[$name]="CUT OFF" times[$name]= details[$name]="it did not start"
    done
    write_archive
}

log_of() { echo "$results/logs/${1//\//-}.txt"; }

# record NAME VERDICT SECONDS DETAIL
record() {
    local detail=${4//[|$'\n']/ }
    verdicts[$1]=$2 times[$1]=${3:+$3 s} details[$1]=${detail:0:160}
    [ "$2" = "CUT OFF" ] || echo "$1: $2" >&2
    write_archive
}

# judge NAME STATUS SECONDS. A check's last line says what it found.
judge() {
    local log verdict=FAILED detail fallback
    log=$(log_of "$1")
    detail=$(grep -a . "$log" | tail -n 1)
    case $2 in
        0) verdict=passed ;;
        "$SKIPPED_STATUS") verdict=SKIPPED ;;
        # The first error is the cause of those after it.
        *) detail=$(grep -a -m 1 -E '^(error[: ]|[A-Za-z._]*Error:)' "$log" || echo "$detail") ;;
    esac
    # The results would be right, but not from the kernel that was to be checked.
    if fallback=$(grep -a -i 'fused attention' "$log" | grep -a -i warning); then
        verdict=FAILED detail=$fallback
    fi
    record "$1" "$verdict" "$3" "$detail"
}

print_report() {
    local name
    echo "gradmesh: $(cat "$bundle/version")."
    [ -z "${CUDA_STANDIN:-}" ] || echo "CUDA ran on the stand-ins, and not on a GPU."
    ! $small || echo "The sizes were tiny, so the speeds mean nothing."
    [ ! -s "$results/figures.jsonl" ] || "$bin/bench" tables "$results/figures.jsonl"
    printf '\n| Row | Result | Time | Detail |\n| --- | --- | ---: | --- |\n'
    for name in "${names[@]}"; do
        echo "| $name | ${verdicts[$name]} | ${times[$name]} | ${details[$name]} |"
    done
}

write_archive() {
    local log most_bytes=$((256 << 10))
    print_report >"$results/report.md" 2>&1
    # A log that ran away keeps its start and its end.
    for log in $(cd "$results/logs" && find . -type f -size +$((2 * most_bytes + 99))c); do
        log=$results/logs/$log
        { head -c $most_bytes "$log" && printf '\n[…]\n' && tail -c $most_bytes "$log"; } >"$scratch/cut"
        mv "$scratch/cut" "$log"
    done
    # Status 1 says only that a log grew while it was read.
    tar -czf "$archive.part" -C "$scratch" "${results##*/}"
    (($? <= 1)) && mv "$archive.part" "$archive"
}

finish_report() {
    write_archive || return 1
    cat "$results/report.md"
    local verdict name count summary=
    local -A counts
    for verdict in passed FAILED SKIPPED "CUT OFF"; do
        count=0
        for name in "${names[@]}"; do
            [ "${verdicts[$name]}" != "$verdict" ] || count=$((count + 1))
        done
        counts[$verdict]=$count summary+="$count $verdict, "
    done
    printf '\n%s. The results are in %s\n' "${summary%, }" "$archive"
    ((counts[passed] > 0 && counts[passed] + counts[SKIPPED] == ${#names[@]}))
}
