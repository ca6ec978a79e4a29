//! A card that stops making progress, on the stand-in for CUDA.

use super::desk;
use crate::support::Outcome;

#[test]
fn a_card_that_hangs_is_named_and_ends_every_rank() {
    let Some(desk) = desk() else { return };
    let layouts =
        [("0", "--nproc 1"), ("1", "--comms nccl --fsdp 2"), ("1", "--comms tcp --fsdp 2")];
    for (card, layout) in layouts {
        let mut run =
            desk.train(&format!("--overwrite --device cuda --collective-timeout 2 {layout}"));
        run.envs([("CUDA_STANDIN_HANG_AFTER", "40"), ("CUDA_STANDIN_FAIL_DEVICE", card)]);
        run.fails(1, &[&format!("device {card}) has made no progress")]);
    }
}
