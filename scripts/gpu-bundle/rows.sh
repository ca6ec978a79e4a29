# The rows, in the order in which they run.

# for_each_row ROW: calls `ROW NAME SECONDS NEEDS COMMAND…` for each. A need is a `has_` function of
# machine.sh. The seconds are a limit that only a hang should reach.
for_each_row() {
    correctness_rows "$1"
    nccl_rows "$1"
    timing_rows "$1"
}

correctness_rows() {
    local row=$1 at_once
    at_once=$(nproc)
    ((at_once <= 6)) || at_once=6
    export test_seconds=240 nccl_test_seconds=60
    # On the stand-ins a kernel is compiled by g++, and runs on one core.
    [ -z "${CUDA_STANDIN:-}" ] || test_seconds=600 nccl_test_seconds=240
    tests_seconds=$((2 * test_seconds))

    $row doctor 120 wgpu_or_not check_doctor
    # A filter is a part of a test's name. With its colons, `cuda::` does not take `cuda_attention::`.
    $row cuda/kernels $tests_seconds cuda run_tests conformance $at_once cuda::
    $row cuda/attention $tests_seconds "cuda bf16" run_tests conformance $at_once cuda_attention::
    $row cuda/tf32 $tests_seconds "cuda bf16" run_tests conformance 1 tf32
    $row cuda/others $tests_seconds cuda run_tests conformance $at_once cuda --skip cuda:: \
        --skip cuda_attention:: --skip tf32

    local on_cuda="--device cuda --nproc 1" on_tcp="--device cuda --comms tcp"
    $row cuda/train/f32 90 cuda same_losses 2e-5 any "$on_cuda"
    $row cuda/train/bf16 90 "cuda bf16" same_losses 5e-3 any "$on_cuda" --precision bf16
    $row cuda/train/lora-records 90 "cuda bf16" same_losses 5e-3 any "$on_cuda" --precision bf16 \
        --lora-rank 4 --data records.jsonl
    $row cuda/train/two-ranks-tcp 90 cuda unless_refused same_losses 2e-5 one-card "$on_tcp --fsdp 2"
    local model=llama-1b needs="cuda bf16 batch_size"
    if $small; then model=tiny; else needs+=" room_for_1b"; fi
    $row cuda/train/full-size 240 "$needs" on_batch parity $model full dense

    # Those that translate shaders need no adapter, and read the checkout.
    local wgpu_tests=(wgpu tiles:: long_attention:: long_options:: --skip cuda --skip translat)
    # `cargo test` runs the rest on a software adapter.
    ! $small || wgpu_tests=(wgpu::rotary)
    $row wgpu/kernels $tests_seconds wgpu with_adapter run_tests conformance $at_once "${wgpu_tests[@]}"
    $row wgpu/train 120 wgpu with_adapter same_losses 2e-5 any "--device wgpu --nproc 1"
    # The software adapter of a small run has no cooperative matrices.
    $small || $row wgpu/cooperative $tests_seconds wgpu with_adapter run_tests conformance $at_once \
        cooperative:: --skip translat
}

nccl_rows() {
    local row=$1 on_nccl="--device cuda --comms nccl" bytes=$((16 << 20)) where placement needs
    ! $small || bytes=4096
    $row nccl/tests $tests_seconds cuda run_nccl_tests cuda
    $row nccl/implicit-order $tests_seconds "cuda implicit_order" in_implicit_order \
        run_nccl_tests two_hosts_give_the_right_values
    for where in one-card two-cards; do
        placement=2-hosts needs=cuda
        [ $where = one-card ] || placement=any needs="cuda two_cards"
        $row nccl/$where/collectives 90 "$needs" unless_refused check_collectives $placement $bytes
        $row nccl/$where/fsdp 90 "$needs" unless_refused same_losses 2e-5 $placement "$on_nccl --fsdp 2"
        $row nccl/$where/tp-bf16 90 "$needs bf16" unless_refused same_losses 5e-3 $placement \
            "$on_nccl --tp 2" --precision bf16
        $row nccl/$where/dp-reduce-bf16 90 "$needs bf16" unless_refused same_losses 5e-4 $placement \
            "$on_nccl --dp 2 --reduce-dtype bf16"
    done
    $row nccl/one-card/fsdp-tp 120 cuda unless_refused same_losses 2e-5 4-hosts "$on_nccl --fsdp 2 --tp 2"
}

timing_rows() {
    local row=$1 models=(smollm2 llama-1b) sizes=() compare=(--bench) group model tuning data
    ! $small || models=(tiny) sizes=(--small) compare=()
    local record=(--figures "${figures:-}") peer=(-- "${peer_python[@]}" "$bundle/pytorch/gpu_peer.py")

    for group in attention products others; do
        $row kernels/cuda/$group 120 "cuda bf16 batch_size" on_batch kernels cuda $group "${sizes[@]}" "${record[@]}"
    done
    $row kernels/pytorch 180 "pytorch batch_size" on_batch peer-kernels "${sizes[@]}" "${record[@]}" "${peer[@]}"

    for model in "${models[@]}"; do
        for tuning in full lora; do
            for data in dense ragged; do
                local name=steps/$model/$tuning/$data steps=(steps "$model" "$tuning" "$data") needs=batch_size
                [ $model/$tuning != llama-1b/full ] || needs+=" room_for_1b"
                $row $name/cuda 180 "cuda bf16 $needs" on_batch "${steps[@]}" cuda "${record[@]}" \
                    --profile "${results:-}/profiles/$model-$tuning-$data.json"
                $row $name/eager 180 "pytorch $needs" on_batch "${steps[@]}" eager "${record[@]}" "${peer[@]}"
                $row $name/compiled 300 "pytorch $needs" on_batch "${steps[@]}" compiled "${record[@]}" "${peer[@]}"
                # A CUDA graph is for one shape, and each ragged batch has its own.
                [ $data = ragged ] ||
                    $row $name/graphs 300 "pytorch $needs" on_batch "${steps[@]}" graphs "${record[@]}" "${peer[@]}"
            done
        done
    done

    # WGPU may be many times slower, so it gets one sample where CUDA gets a batch.
    record+=(--batch-size 1)
    for group in attention products others; do
        $row wgpu-speed/kernels/$group 180 wgpu "$bin/bench" kernels wgpu $group "${sizes[@]}" "${record[@]}"
    done
    for model in "${models[@]}"; do
        for tuning in full lora; do
            needs=wgpu
            [ $model/$tuning != llama-1b/full ] || needs+=" batch_size room_for_1b"
            for data in dense ragged; do
                $row wgpu-speed/$model/$tuning/$data 180 "$needs" "$bin/bench" steps $model $tuning $data wgpu "${record[@]}"
            done
        done
    done
    $row backends 480 "cuda wgpu_or_not" compare_backends "${compare[@]}"
}
