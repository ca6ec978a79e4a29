//! `--reduce-dtype`, and reductions on NCCL.

use std::fs;

use crate::support::{Desk, Outcome, assert_relatively_close};

/// Trains into `out` and `half`, and checks that bf16 moves the gradients, but only a little.
fn assert_bf16_rounds_the_gradients(desk: &Desk, layout: &str, bf16: &str) {
    desk.train(&format!("--overwrite --steps 2 {layout}")).succeeds();
    let printed =
        desk.train(&format!("--overwrite --steps 2 --out half {layout} {bf16}")).succeeds();
    assert!(printed.contains("gradients summed in bf16"), "{printed}");
    let [full, half] = ["out", "half"].map(|out| desk.column(out, "grad_norm"));
    assert_relatively_close(layout, &half, &full, 1e-2);
    assert_ne!(half[0], full[0], "{layout}");
    assert_eq!(desk.column("half", "loss")[0], desk.column("out", "loss")[0], "{layout}");
}

#[test]
fn bf16_halves_the_gradients_traffic() {
    let desk = Desk::with_model("biased");
    fs::write(desk.path("run.toml"), "reduce-dtype = 'bf16'").unwrap();
    assert_bf16_rounds_the_gradients(&desk, "--dp 2 --comms tcp", "--config run.toml");
    let [full, half] = ["out", "half"].map(|out| desk.column(out, "comm_bytes")[0]);
    assert!((0.5..0.51).contains(&(half / full)), "{half} and {full}");
}

#[test]
fn one_rank_rounds_nothing_and_a_resume_may_change_the_type() {
    let desk = Desk::with_model("biased");
    desk.train("").succeeds();
    let printed = desk.train("--out half --stop-after 1 --reduce-dtype bf16").succeeds();
    assert!(!printed.contains("summed in bf16"), "{printed}");
    assert_eq!(desk.column("half", "grad_norm"), desk.column("out", "grad_norm")[..1]);
    desk.train("--out half --resume --fsdp 2 --reduce-dtype bf16").succeeds();
    assert_relatively_close(
        "loss",
        &desk.column("half", "loss"),
        &desk.column("out", "loss"),
        1e-3,
    );
}

#[cfg(all(feature = "cuda", unix))]
mod cuda {
    use std::io::Write;

    use gradmesh::accel::Cuda;
    use gradmesh::comms::nvidia::Nccl;
    use gradmesh::comms::{ReduceOp, run_local};
    use gradmesh::parallel::DeviceMesh;
    use gradmesh::{DType, Tensor};

    use super::*;

    /// If not, it says that the test is skipped.
    fn has_stand_ins() -> bool {
        let found = std::env::var_os("CUDA_STANDIN").is_some();
        if !found {
            let test = std::thread::current().name().unwrap_or("a test").to_owned();
            let notice = format!("SKIPPED {test}: it runs under scripts/with-cuda-standin\n");
            std::io::stderr().write_all(notice.as_bytes()).unwrap();
        }
        found
    }

    #[test]
    fn nccl_sums_gradients_in_bf16() {
        if has_stand_ins() {
            let layout = "--device cuda --comms nccl --dp 2 --fsdp 2";
            let desk = Desk::with_model("biased");
            assert_bf16_rounds_the_gradients(&desk, layout, "--reduce-dtype bf16");
        }
    }

    #[test]
    fn the_extremes_of_an_axis_keep_nan_on_nccl() {
        if !has_stand_ins() {
            return;
        }
        let rank = |ring: gradmesh::comms::Ring| {
            let cuda = Cuda::for_local_rank(ring.rank()).unwrap();
            let world = Nccl::connect(ring, cuda.compute_stream()).unwrap();
            let mesh = DeviceMesh::new(cuda, world, [("dp", 2)]).unwrap();
            let values = [[f32::NAN, 1.0, f32::NEG_INFINITY], [5.0, 2.0, 3.0]][mesh.rank()];
            let values = Tensor::from_slice(mesh.device(), &values, &[3]).unwrap();
            for dtype in [DType::F32, DType::BF16] {
                for (op, expected) in
                    [(ReduceOp::Max, "[NaN, 2.0, 3.0]"), (ReduceOp::Min, "[NaN, 1.0, -inf]")]
                {
                    let found =
                        mesh.world().all_reduce(&values.to_dtype(dtype).unwrap(), op).unwrap();
                    assert_eq!(found.dtype(), dtype);
                    assert_eq!(format!("{:?}", found.to_vec().unwrap()), expected);
                }
            }
        };
        run_local(2, rank).unwrap();
    }
}
