//! Ranks that cannot use NCCL, that die, and that only finish first.

use std::fs;
use std::process::exit;
use std::thread::sleep;
use std::time::Duration;

use gradmesh_comms::ElementType::F32;
use gradmesh_comms::ReduceOp::Sum;
use gradmesh_comms::nvidia::{LIBRARY_PATH, Library, Nccl, load};
use gradmesh_comms::{Collective, Error, Span, run_local};
use tempfile::tempdir;

use super::gpu::{Buffer, has_gpus, on_gpu};
use super::{OnNccl, shielded, take_gpus};
use crate::conformance::results::all_reduce;
use crate::conformance::{Transport, span};
use crate::failures::assert_lost;
use crate::processes::{folder, join, launch, signal, this_test};

fn ones() -> Span<Buffer> {
    span(F32, [1.0; 4])
}

fn barrier(group: &Nccl) -> gradmesh_comms::Result<()> {
    Collective::<Buffer>::barrier(group)
}

fn split(group: &Nccl, groups: &[Vec<usize>]) -> Nccl {
    Collective::<Buffer>::split(group, groups).unwrap()
}

#[test]
fn two_ranks_on_one_gpu_are_named() {
    if !has_gpus(1) {
        return;
    }
    let _gpus = take_gpus();
    run_local(2, |world| {
        on_gpu(0, |stream| {
            let obstacle = Nccl::obstacle(&world, Some(&stream)).unwrap().unwrap();
            assert!(obstacle.starts_with("ranks 0 and 1 are on the same GPU (GPU-"), "{obstacle}");
            let error = Nccl::connect(world, stream).unwrap_err();
            assert!(matches!(error, Error::Config(text) if text.contains(&obstacle)));
        })
    })
    .unwrap();
}

#[test]
fn a_rank_that_is_not_on_cuda_is_named() {
    let obstacles = run_local(2, |world| Nccl::obstacle(&world, None).unwrap().unwrap());
    assert_eq!(obstacles.unwrap(), ["rank 0 is not on a CUDA device"; 2]);
}

#[test]
fn a_rank_with_no_nccl_is_named_by_all() {
    if let Some(world) = join() {
        if world.rank() == 1 {
            let driver = load(Library::Driver).unwrap();
            // SAFETY: the ring's threads do not read the environment.
            unsafe { std::env::set_var(LIBRARY_PATH, driver.path.join("nothing")) };
        }
        let obstacle = on_gpu(0, |stream| Nccl::obstacle(&world, Some(&stream))).unwrap().unwrap();
        assert!(obstacle.starts_with("rank 1 has no NCCL: cannot find NCCL (libnccl.so.2)"));
        exit(0);
    }
    if has_gpus(1) {
        let (_gpus, folder) = (take_gpus(), tempdir().unwrap());
        assert_eq!(launch(2, || this_test(&folder)).unwrap(), 0);
    }
}

/// Rank 2 makes its call, so the ring misses nothing, and dies before its GPU can run it.
#[test]
fn a_killed_rank_wakes_the_others_and_is_named() {
    if let Some(ring) = join() {
        on_gpu(ring.rank(), |stream| {
            let world = Nccl::connect(ring, stream).unwrap();
            let pair = split(&world, &[vec![0, 1], vec![2, 3]]);
            let trios = [(); 2].map(|()| split(&world, &[vec![0, 1, 2], vec![3]]));
            // A first call would wait on the host.
            for group in [&pair, &trios[0], &trios[1]] {
                all_reduce(group, ones(), Sum);
            }
            let values = ones();
            if world.rank() == 2 {
                // Rank 3 never makes this call, which holds up this GPU and no other header.
                let _ = pair.all_reduce(vec![ones()], Sum).unwrap().wait();
            }
            // Aborting either of these waits for both.
            for trio in &trios {
                trio.all_reduce(vec![values.clone()], Sum).unwrap().wait().unwrap();
            }
            barrier(&world).unwrap();
            // Rank 2 passes this once all have passed that. They may hear of its death here.
            let _ = barrier(&world);
            match world.rank() {
                2 => _ = signal(std::process::id() as i32, libc::SIGKILL),
                3 => {
                    while barrier(&trios[0]).is_ok() {
                        sleep(Duration::from_millis(10))
                    }
                }
                _ => values.buffer.synchronise(),
            }
            // Rank 3's has no other rank to miss, and must refuse too.
            assert_lost(trios[0].all_reduce(vec![values], Sum).map(drop), 2);
            assert_lost(barrier(&pair), 2);
            assert_lost(barrier(&world), 2);
        });
        fs::write(folder().unwrap().join(std::env::var("RANK").unwrap()), "").unwrap();
        exit(0);
    }
    if !has_gpus(4) {
        return;
    }
    // NCCL reports a lost peer over a network, but not over NVLink or shared memory.
    for (nccl_is_silent, version) in [("0", "22707"), ("1", "21903"), ("1", "23207")] {
        let (_gpus, folder) = (take_gpus(), tempdir().unwrap());
        let command = || {
            let mut command = shielded(&folder);
            command.env("CUDA_STANDIN_SILENT_LOSS", nccl_is_silent);
            command.env("CUDA_STANDIN_NCCL_VERSION", version);
            command
        };
        assert_eq!(launch(4, command).unwrap(), 0);
        assert!(["0", "1", "3"].iter().all(|rank| folder.path().join(rank).exists()));
    }
}

/// The others then wait for each other for longer than it takes to find a rank gone.
#[test]
fn a_rank_that_finishes_first_disturbs_nobody() {
    if let Some(ring) = join() {
        on_gpu(ring.rank(), |stream| {
            let world = Nccl::connect(ring, stream).unwrap();
            assert_eq!(all_reduce(&world, ones(), Sum), [3.0; 4]);
            let values = ones();
            match world.rank() {
                0 => return,
                1 => world.send(vec![values.clone()], 2).unwrap().wait().unwrap(),
                _ => {
                    sleep(Duration::from_secs(4));
                    world.receive(vec![values.clone()], 1).unwrap().wait().unwrap();
                }
            }
            values.buffer.synchronise();
            let peer = 3 - world.rank();
            let sent = world.send(vec![values], peer).unwrap();
            world.receive(vec![ones()], peer).unwrap().wait().and(sent.wait()).unwrap();
        });
        exit(0);
    }
    if has_gpus(3) {
        let (_gpus, folder) = (take_gpus(), tempdir().unwrap());
        assert_eq!(launch(3, || this_test(&folder)).unwrap(), 0);
    }
}

#[test]
fn a_rank_that_left_without_making_the_call_is_named() {
    if !has_gpus(3) {
        return;
    }
    OnNccl::run(3, |world| {
        if world.rank() != 1 {
            let values = ones();
            let call = world.all_reduce(vec![values.clone()], Sum).and_then(|call| call.wait());
            values.buffer.synchronise();
            assert_lost(call.and_then(|()| barrier(&world)), 1);
        }
    });
}
