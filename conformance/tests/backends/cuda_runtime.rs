//! What CUDA's back end promises beyond the contract: its pool, transfers, cache and errors.

use std::ffi::{CStr, c_char};
use std::process::Command;
use std::{env, fs, thread};

use gradmesh::accel::{
    Accelerator, AdamStep, AdamTensors, Binary, Cuda, CudaBuffer, SgdStep, SgdTensors, Target, View,
};
use gradmesh::comms::nvidia::{Library, load};
use gradmesh::comms::{Access, HostBuffer};
use gradmesh::{DType, Device, Error};

use crate::child::Watched;
use crate::cuda::card::open;
use crate::cuda::skip;
use crate::long_attention::{Array, Problem};
use crate::long_options::packed;

/// Set in a process that [`with_switches`] started, to the word for its case.
const CASE: &str = "GRADMESH_TEST_CASE";

fn on_standins() -> bool {
    let found = env::var_os("CUDA_STANDIN").is_some();
    if !found {
        skip("it needs scripts/with-cuda-standin");
    }
    found
}

/// One of the stand-ins' counters, for this thread.
fn counted(name: &CStr) -> i64 {
    counter("cudaStandinThreadCounter", name)
}

fn counter(function: &str, name: &CStr) -> i64 {
    type Counter = unsafe extern "C" fn(*const c_char) -> i64;
    let driver = load(Library::Driver).unwrap();
    // SAFETY: the stand-ins' README gives this signature.
    unsafe { driver.symbol::<Counter>(function).unwrap()(name.as_ptr()) }
}

/// Runs the calling test again in a process of its own, since switches are read only once.
fn with_switches(case: &str, switches: &[(&str, &str)]) {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap()]);
    let output = command.env(CASE, case).envs(switches.iter().copied()).finish();
    let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && report.contains(" 1 passed"), "{switches:?}: {report}");
}

fn floats<'a>(buffer: &'a CudaBuffer, shape: &'a [usize; 1]) -> View<'a, CudaBuffer> {
    View { buffer, dtype: DType::F32, offset: 0, shape, strides: &[1] }
}

fn filled(gpu: &Cuda, value: f32, len: usize) -> CudaBuffer {
    let buffer = gpu.allocate(4 * len).unwrap();
    gpu.fill(value, floats(&buffer, &[len])).unwrap();
    buffer
}

fn values(gpu: &Cuda, buffer: &CudaBuffer, len: usize) -> Vec<f32> {
    let mut values = vec![0.0; len];
    gpu.read(buffer, 0, bytemuck::cast_slice_mut(&mut values)).unwrap();
    values
}

#[test]
fn a_steady_step_neither_allocates_nor_waits_and_one_launch_serves_all_tensors() {
    let Some(gpu) = on_standins().then(open).flatten() else { return };
    let tensors: Vec<_> = (0..200).map(|_| [1.0; 4].map(|x| filled(&gpu, x, 100))).collect();
    let views: Vec<_> =
        tensors.iter().map(|buffers| buffers.each_ref().map(|x| floats(x, &[100]))).collect();
    let step = || {
        let total = gpu.allocate(4).unwrap();
        gpu.write(&total, 0, &[0; 4]).unwrap();
        gpu.sum_squares(views.as_flattened(), floats(&total, &[1])).unwrap();
        let adam = views.iter().map(|&[value, gradient, mean, mean_square]| AdamTensors {
            value,
            gradient,
            mean,
            mean_square,
        });
        let step = AdamStep {
            gradient_scale: 1.0,
            l2: 0.0,
            one_minus_beta1: 0.5,
            beta2: 0.5,
            one_minus_beta2: 0.5,
            decay: 1.0,
            step_size: 1.0,
            root_correction: 1.0,
            eps: 0.0,
        };
        gpu.adam(step, &adam.collect::<Vec<_>>()).unwrap();
        let sgd = views.iter().map(|&[value, gradient, ..]| SgdTensors {
            value,
            gradient,
            velocity: None,
        });
        let step =
            SgdStep { gradient_scale: 1.0, l2: 0.0, momentum: 0.0, nesterov: false, rate: 2.0 };
        gpu.sgd(step, &sgd.collect::<Vec<_>>()).unwrap();
    };
    let counts =
        || [c"allocations", c"pinned_allocations", c"host_waits", c"launches"].map(counted);
    step();
    let mut expected = counts();
    step();
    // Two for the sum, and one for each optimizer.
    expected[3] += 4;
    assert_eq!(counts(), expected);
    assert_eq!(values(&gpu, &tensors[199][0], 100), [-5.0; 100]);
}

/// The launches and the cuBLAS calls of `work`.
fn calls(work: impl FnOnce()) -> [i64; 2] {
    let counts = || [c"launches", c"gemms"].map(counted);
    let before = counts();
    work();
    let after = counts();
    [after[0] - before[0], after[1] - before[1]]
}

#[test]
fn adding_a_bf16_product_to_a_bf16_result_is_one_call_of_cublas() {
    let Some(gpu) = on_standins().then(open).flatten().map(Device::new) else { return };
    let [a, b, out] = [[1, 40, 8], [1, 8, 72], [1, 40, 72]]
        .map(|shape| Array::random(&gpu, DType::BF16, &shape, 1));
    for strides in [[0, 72, 1], [0, 1, 8]] {
        let (b, out) =
            (View { strides: &strides, ..b.view() }, Target { view: out.view(), accumulate: true });
        assert_eq!(calls(|| gpu.kernels().matmul(a.view(), b, out).unwrap()), [0, 1]);
    }
}

#[test]
fn many_short_samples_take_few_more_calls_than_their_padded_batch() {
    let Some(gpu) = on_standins().then(open).flatten().map(Device::new) else { return };
    let lengths: Vec<_> = (0..200).map(|index| 1 + index * index % 24).collect();
    let padded = Problem::new([200, 24, 24, 4, 2, 8], true, DType::F32);
    let [padded, packed] = [padded, packed(&lengths, [4, 2, 8], true)]
        .map(|problem| calls(|| drop(problem.run(&gpu).unwrap())));
    assert!(packed[0] <= 2 * padded[0] && packed[1] <= 2 * padded[1], "{packed:?}, {padded:?}");
}

#[test]
fn large_writes_in_a_row_all_arrive() {
    const LEN: usize = 1_300_000;
    let Some(gpu) = open() else { return };
    let buffers: Vec<_> = (0..6).map(|_| gpu.allocate(4 * LEN).unwrap()).collect();
    let contents = |number: usize| (0..LEN).map(|i| (i + number) as f32).collect::<Vec<_>>();
    for (number, buffer) in buffers.iter().enumerate() {
        gpu.write(buffer, 0, bytemuck::cast_slice(&contents(number))).unwrap();
    }
    for (number, buffer) in buffers.iter().enumerate() {
        assert!(values(&gpu, buffer, LEN) == contents(number), "buffer {number} differs");
    }
}

#[test]
fn a_loan_follows_earlier_kernels_and_precedes_later_ones() {
    let Some(gpu) = open() else { return };
    let mut results = Vec::new();
    for access in [Access::Update, Access::Write, Access::Write, Access::Read, Access::Update] {
        let (buffer, written) = (filled(&gpu, 7.0, 4), results.len() as f32);
        let mut loan = buffer.stage(4..12, access).unwrap();
        let transfer = move || {
            loan.arrive().unwrap();
            if access != Access::Write {
                assert_eq!(bytemuck::cast_slice::<_, f32>(loan.bytes()), [7.0; 2]);
            }
            if access != Access::Read {
                bytemuck::cast_slice_mut(loan.bytes_mut()).fill(written);
            }
            loan
        };
        thread::spawn(transfer).join().unwrap().finish().unwrap();
        let all = floats(&buffer, &[4]);
        gpu.binary(Binary::Add, all, all, all).unwrap();
        results.push((buffer, if access == Access::Read { 14.0 } else { 2.0 * written }));
    }
    for (buffer, middle) in results {
        assert_eq!(values(&gpu, &buffer, 4), [14.0, middle, middle, 14.0]);
    }
}

#[test]
fn operands_outside_their_buffer_or_on_another_device_are_refused() {
    let (Some(gpu), Some(other)) = (open(), open()) else { return };
    let buffer = filled(&gpu, 1.0, 4);
    let refusals = [
        gpu.fill(0.0, floats(&buffer, &[5])),
        gpu.write(&buffer, 13, &[0; 4]),
        gpu.read(&buffer, usize::MAX, &mut [0]),
        other.fill(0.0, floats(&buffer, &[4])),
    ];
    assert!(
        refusals.iter().all(|refusal| matches!(refusal, Err(Error::Invalid { .. }))),
        "{refusals:?}"
    );
    assert_eq!(values(&gpu, &buffer, 4), [1.0; 4]);
}

#[test]
fn idle_memory_is_freed_before_memory_is_said_to_be_out() {
    if env::var_os(CASE).is_none() {
        if on_standins() {
            with_switches("", &[("CUDA_STANDIN_MEMORY_MIB", "200")]);
        }
        return;
    }
    let gpu = open().unwrap();
    drop(gpu.allocate(120 << 20).unwrap());
    let _held = gpu.allocate(128 << 20).unwrap();
    let error = gpu.allocate(100 << 20).unwrap_err();
    assert!(matches!(error, Error::OutOfMemory { requested, .. } if requested == 100 << 20));
    assert_eq!(values(&gpu, &filled(&gpu, 3.0, 2), 2), [3.0; 2]);
}

#[test]
fn capacity_is_what_is_free_and_running_out_names_who_holds_the_rest() {
    if env::var_os(CASE).is_none() {
        if on_standins() {
            with_switches("", &[("CUDA_STANDIN_MEMORY_MIB", "320")]);
        }
        return;
    }
    let exhausted = |gpu: &Cuda| gpu.allocate(200 << 20).unwrap_err().to_string();
    // The reserve is a sixteenth of the card, and cuBLAS's workspace takes 32 MiB of each pool.
    let first = open().unwrap();
    assert_eq!(first.capacity(), Some(300 << 20));
    drop(first.allocate(100 << 20).unwrap());
    let memory = first.memory();
    assert_eq!((memory.current_bytes, memory.held_bytes), (32 << 20, Some(132 << 20)));
    let _held = first.allocate(100 << 20).unwrap();
    assert!(exhausted(&first).starts_with(&format!("{} is out of memory", first.name())));

    let second = open().unwrap();
    assert_eq!(second.capacity(), Some(168 << 20));
    let error = exhausted(&second);
    assert!(error.contains("other processes") && error.contains("132 MiB of 320 MiB"), "{error}");
    // The first was told of more than is left now, so here it is the driver that refuses.
    let error = first.allocate(160 << 20).unwrap_err().to_string();
    assert!(error.contains("hold 32.0 MiB of 320 MiB"), "{error}");
    assert_eq!(values(&first, &filled(&first, 3.0, 2), 2), [3.0; 2]);
}

#[test]
fn freed_blocks_serve_other_sizes_and_neighbours_keep_their_values() {
    let Some(gpu) = on_standins().then(open).flatten() else { return };
    let round = |lens: [usize; 3]| {
        let buffers = lens.map(|len| filled(&gpu, len as f32, len));
        for (buffer, len) in buffers.iter().zip(lens) {
            assert!(values(&gpu, buffer, len) == vec![len as f32; len]);
        }
        counted(c"allocations")
    };
    assert_eq!(round([3, 65, 1000]), round([1100, 1, 64]));
}

#[test]
fn the_conformance_suite_gets_each_buffer_unwritten_and_alone() {
    let Some(gpu) = on_standins().then(crate::cuda::open).flatten() else { return };
    let before = counted(c"allocations");
    drop([1.0, 2.0].map(|value| filled(&gpu, value, 64)));
    assert!(values(&gpu, &gpu.allocate(4 * 64).unwrap(), 64).iter().all(|value| value.is_nan()));
    assert_eq!(counted(c"allocations") - before, 3);
}

#[test]
fn a_failure_of_the_device_is_the_error_of_every_later_call() {
    if env::var_os(CASE).is_none() {
        if on_standins() {
            with_switches("", &[("CUDA_STANDIN_FAIL_AFTER", "0")]);
        }
        return;
    }
    let gpu = open().unwrap();
    let buffer = filled(&gpu, 1.0, 4);
    let first = gpu.synchronize().unwrap_err().to_string();
    assert!(first.starts_with(&gpu.name()) && first.contains("CUDA_ERROR"), "{first}");
    let later = [
        gpu.allocate(4).map(drop),
        gpu.write(&buffer, 0, &[0]),
        gpu.read(&buffer, 0, &mut [0]),
        gpu.fill(0.0, floats(&buffer, &[4])),
    ];
    later.into_iter().for_each(|result| assert_eq!(result.unwrap_err().to_string(), first));
}

#[test]
fn the_cache_spares_compiling_and_a_corrupt_or_unwritable_one_does_no_harm() {
    if let Ok(compiles) = env::var(CASE) {
        let gpu = open().unwrap();
        assert_eq!(values(&gpu, &filled(&gpu, 3.0, 2), 2), [3.0; 2]);
        // A step's files are loaded together, and compile on other threads.
        let files = counted(c"module_loads");
        let expected = if compiles == "all" { files } else { compiles.parse().unwrap() };
        assert!(files > 1);
        return assert_eq!(counter("cudaStandinCounter", c"compiles"), expected);
    } else if !on_standins() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let cache = ("GRADMESH_CACHE_DIR", folder.path().to_str().unwrap());
    with_switches("all", &[cache]);
    with_switches("0", &[cache]);
    let file = folder.path().join("cuda").read_dir().unwrap().next().unwrap().unwrap().path();
    let mut flipped = fs::read(&file).unwrap();
    flipped[100] ^= 1;
    for corrupt in [&flipped[..], &[]] {
        fs::write(&file, corrupt).unwrap();
        with_switches("1", &[cache]);
    }
    with_switches("0", &[cache]);
    with_switches("all", &[cache, ("CUDA_STANDIN_CAPABILITY", "8.6")]);
    // Its driver is older than its NVRTC, too.
    with_switches("all", &[cache, ("CUDA_STANDIN_NVRTC", "13.2")]);
    with_switches("all", &[("GRADMESH_CACHE_DIR", file.to_str().unwrap())]);
}

#[test]
fn each_obstacle_is_an_error_that_names_its_mend() {
    if let Ok(expected) = env::var(CASE) {
        let error = Cuda::new().unwrap_err().to_string();
        return assert!(error.contains(&expected), "{error}");
    } else if !on_standins() {
        return;
    }
    for (switch, expected) in [
        (("CUDA_STANDIN_DEVICES", "0"), "shows no GPU"),
        (("CUDA_VISIBLE_DEVICES", ""), "CUDA_VISIBLE_DEVICES=\"\"; change or unset"),
        (("CUDA_STANDIN_DRIVER", "11.8"), "found one for CUDA 11.8, need 12.0; update"),
        (("CUDA_STANDIN_DRIVER", "12.4"), "12.4, need 13.0 for NVRTC 13; update the driver, or"),
        (("CUDA_STANDIN_CAPABILITY", "6.1"), "capability 6.1, and gradmesh needs 7.0"),
        (("CUDA_STANDIN_CAPABILITY", "7.0"), "does not support; install that of CUDA 12"),
        (("CUDA_STANDIN_CAPABILITY", "20.0"), "does not support; install a newer one"),
    ] {
        with_switches(expected, &[switch]);
    }
    // Only these folders are searched, so the machine's own libraries stay out of it.
    let all: Vec<_> = env::split_paths(&env::var_os("LD_LIBRARY_PATH").unwrap()).collect();
    for (name, file) in
        [("driver", "libcuda.so"), ("nvrtc", "libnvrtc.so"), ("cublas", "libcublas.so")]
    {
        let rest = env::join_paths(all.iter().filter(|folder| !folder.ends_with(name))).unwrap();
        with_switches(file, &[(gradmesh::comms::nvidia::LIBRARY_PATH, rest.to_str().unwrap())]);
    }
}

#[test]
fn local_ranks_take_the_visible_devices_in_turn() {
    if let Ok(expected) = env::var(CASE) {
        for (rank, ordinal) in expected.chars().enumerate() {
            let name = Cuda::for_local_rank(rank).unwrap().name();
            assert!(name.ends_with(&format!("device {ordinal})")), "rank {rank} has {name}");
        }
    } else if on_standins() {
        with_switches("010", &[("CUDA_STANDIN_DEVICES", "2")]);
        with_switches("000", &[("CUDA_VISIBLE_DEVICES", "5")]);
    }
}
