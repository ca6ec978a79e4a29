//! WGPU's matrix product: each of its tiles, its windows, and the cache of its choice of tiles.

use std::fs;
use std::path::{Path, PathBuf};

use gradmesh::DType::{self, BF16, F32};
use gradmesh::accel::{Accelerator, Cpu, Target, View, Wgpu, WgpuRestrictions};

use crate::wgpu::open;

#[derive(Clone, Copy, Debug)]
struct Case {
    /// The batch, the rows, the depth and the columns.
    shape: [usize; 4],
    /// Whether each of `a` and `b` is stored transposed.
    transposed: [bool; 2],
    dtype: DType,
    /// The elements before and after each operand.
    margin: usize,
    accumulate: bool,
}

/// Multiples of 1/8 up to 1. Their sums of products are exact in f32, in any order.
fn eighths(index: usize) -> f32 {
    (noise(index) * 8.0).round() / 8.0
}

fn noise(index: usize) -> f32 {
    let mixed = (index as u32).wrapping_mul(0x9e37_79b9);
    (mixed ^ mixed >> 15).wrapping_mul(0x85eb_ca6b) as i32 as f32 / 2f32.powi(31)
}

impl Case {
    fn new(shape: [usize; 4], transposed: [bool; 2]) -> Self {
        Self { shape, transposed, dtype: F32, margin: 4, accumulate: false }
    }

    /// The bytes of the result and its margins, for operands that hold `values`.
    fn run(self, device: &impl Accelerator, values: fn(usize) -> f32) -> Vec<u8> {
        let Self { shape: [batch, m, k, n], transposed, dtype, margin, accumulate } = self;
        let matrices = [(m, k, transposed[0]), (k, n, transposed[1]), (m, n, false)];
        let mut numbers = (0..).map(values);
        let operands = matrices.map(|(rows, columns, transposed)| {
            let count = batch * rows * columns + 2 * margin;
            let bytes: Vec<_> = (numbers.by_ref().take(count))
                .flat_map(|value| value.to_le_bytes().into_iter().skip(4 - dtype.size()))
                .collect();
            let buffer = device.allocate(bytes.len()).unwrap();
            device.write(&buffer, 0, &bytes).unwrap();
            let [down, across] = if transposed { [1, rows] } else { [columns, 1] };
            (buffer, [batch, rows, columns], [rows * columns, down, across])
        });
        let [a, b, view] = (operands.each_ref()).map(|(buffer, shape, strides)| View {
            buffer,
            dtype,
            offset: margin,
            shape,
            strides,
        });
        device.matmul(a, b, Target { view, accumulate }).unwrap();
        let mut bytes = vec![0; (view.numel() + 2 * margin) * dtype.size()];
        device.read(view.buffer, 0, &mut bytes).unwrap();
        bytes
    }

    fn assert_right(self, gpu: &Wgpu, label: &str) {
        let (got, wanted) = (self.run(gpu, eighths), self.run(&Cpu::new().unwrap(), eighths));
        let wrong = got.iter().zip(&wanted).position(|(got, wanted)| got != wanted);
        assert_eq!(wrong, None, "the first wrong byte, with {label} on {self:?}");
    }
}

#[test]
fn every_tile_is_right_and_gives_the_same_bits() {
    // Each way to read an operand and to write the result, over more than one of the largest tile.
    let unaligned = |transposed| Case { margin: 3, ..Case::new([2, 131, 35, 133], transposed) };
    let cases = [
        Case::new([2, 133, 36, 136], [false, true]),
        Case { dtype: BF16, accumulate: true, ..Case::new([2, 132, 37, 140], [true, false]) },
        unaligned([false, false]),
        Case { accumulate: true, ..unaligned([true, true]) },
        // With no tile forced, this one gets a thread for each element.
        Case { margin: 1, ..Case::new([3, 5, 50, 7], [false, false]) },
    ];
    let Some(free) = open(WgpuRestrictions::default()) else { return };
    let bits = cases.map(|case| case.run(&free, noise));
    for name in Wgpu::tile_names() {
        let least = WgpuRestrictions { baseline: true, tile: Some(name), ..Default::default() };
        let gpu = open(least).unwrap();
        for (case, bits) in cases.iter().zip(&bits) {
            case.assert_right(&gpu, name);
            assert!(case.run(&gpu, noise) == *bits, "{name} gives other bits on {case:?}");
        }
        let kind = format!("matmul_{}", name.split(' ').next().unwrap());
        assert!(gpu.probe().sources().iter().all(|(kernel, _)| kernel.starts_with(&kind)));
    }
}

#[test]
fn a_staged_tile_takes_many_workgroups_and_a_long_depth() {
    let forced = WgpuRestrictions { tile: Some("staged 32x32"), ..Default::default() };
    let Some(gpu) = open(forced) else { return };
    for shape in [[65_537, 2, 1, 2], [2, 5, 70_001, 5]] {
        Case { margin: 1, ..Case::new(shape, [false, false]) }.assert_right(&gpu, "a staged tile");
    }
}

#[test]
fn operands_past_the_binding_limit_are_multiplied_in_windows() {
    let small = WgpuRestrictions { binding_bytes: Some(64 << 10), ..Default::default() };
    let Some(gpu) = open(small) else { return };
    let shapes = [[1, 200, 160, 240], [1, 2, 520, 300], [1, 8, 20_000, 8], [700, 8, 8, 8]];
    for (shape, accumulate) in shapes.into_iter().zip([false, true, true, false]) {
        for transposed in [[false, true], [true, false]] {
            Case { accumulate, ..Case::new(shape, transposed) }.assert_right(&gpu, "windows");
        }
    }
    // Several passes add to each result, and it is still rounded once.
    Case { dtype: BF16, accumulate: true, ..Case::new([2, 40, 2000, 40], [true, false]) }
        .assert_right(&gpu, "windows");
}

/// Too large to go untuned, in the class of medium products.
const TUNED: Case = Case {
    shape: [1, 260, 260, 260],
    transposed: [false, true],
    dtype: F32,
    margin: 4,
    accumulate: false,
};

fn files(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn tiles_are_timed_once_and_the_choice_is_kept() {
    let folder = tempfile::tempdir().unwrap();
    // Cooperative matrices would take the product where they can.
    let plain = WgpuRestrictions { baseline: true, ..Default::default() };
    let device = || Some(open(plain)?.with_cache_folder(folder.path()));
    let dispatches = |gpu: &Wgpu| {
        let before = gpu.probe().counts().dispatches;
        TUNED.assert_right(gpu, "the chosen tile");
        gpu.probe().counts().dispatches - before
    };
    let Some(first) = device() else { return };
    Case { shape: [1, 64, 64, 128], ..TUNED }.assert_right(&first, "no tuning");
    assert_eq!((first.probe().counts().dispatches, files(folder.path()).len()), (1, 0));
    assert!(dispatches(&first) > Wgpu::tile_names().len() as u64);
    assert_eq!(dispatches(&first), 1);
    let [file] = &files(folder.path())[..] else { panic!("there is not one cache file") };

    let kept = "thin: direct 4x4\nmedium: staged 32x32\nlarge: direct 4x4\n";
    fs::write(file, kept).unwrap();
    let second = device().unwrap();
    assert_eq!(dispatches(&second), 1);
    assert_eq!(second.probe().sources()[0].0, "matmul_staged");
    assert_eq!(first.memory().peak_bytes, second.memory().peak_bytes);

    fs::write(file, &kept[..kept.len() - 3]).unwrap();
    assert!(dispatches(&device().unwrap()) > 1, "a corrupt file is not believed");
    assert_eq!(dispatches(&device().unwrap()), 1, "and it is replaced");
    assert_eq!(files(folder.path()).len(), 1);
}

#[test]
fn a_product_needs_neither_a_cache_nor_room_to_time_tiles() {
    let not_a_folder = tempfile::NamedTempFile::new().unwrap();
    for memory_bytes in [None, Some(1 << 20)] {
        let Some(gpu) = open(WgpuRestrictions { memory_bytes, ..Default::default() }) else {
            return;
        };
        TUNED.assert_right(&gpu.with_cache_folder(not_a_folder.path()), "no cache");
    }
}
