//! The CPU, on every instruction set that this machine has.

use gradmesh::accel::{Accelerator, Attention, Cpu, View};
use gradmesh::{DType, Device};
use gradmesh_conformance::{Family, check_same_bits, conformance_tests};

conformance_tests!(complete: Cpu::with_threads(3).map(|cpu| vec![cpu]));

/// The result of one thread is checked against the reference, and that of three against its bits.
#[test]
fn every_instruction_set_conforms_with_the_same_bits_on_any_count_of_threads() {
    let [one, three] = [1, 3].map(|threads| Cpu::for_each_instruction_set(threads).unwrap());
    let pairs = one.into_iter().zip(three).map(|(one, three)| [one, three].map(Device::new));
    let pairs = Vec::from_iter(pairs);
    for &family in Family::ALL {
        check_same_bits(family, &pairs).unwrap();
    }
}

#[test]
fn the_checked_instruction_sets_run_from_the_default_down_to_scalar() {
    let cpus = Cpu::for_each_instruction_set(1).unwrap();
    let names: Vec<_> = cpus.iter().map(|cpu| format!("{cpu:?}")).collect();
    assert_eq!(names[0], format!("{:?}", Cpu::with_threads(1).unwrap()));
    assert_eq!(names[names.len() - 1], "cpu (no vectors, 1 thread)");
    assert!(names[names.len() - 2].contains("emulated BF16"));
    if names[0].contains("AVX-512") {
        assert!(names.contains(&"cpu (AVX-512, 1 thread)".into()));
        assert!(names.contains(&"cpu (AVX2, 1 thread)".into()));
    }
}

#[test]
fn attention_refuses_heads_with_no_width_and_a_scale_that_is_not_positive() {
    let cpu = Cpu::with_threads(1).unwrap();
    let buffer = &cpu.allocate(20).unwrap();
    for (width, scale, cause) in [(0, 1.0, "no width"), (1, 0.0, "scale 0"), (1, -1.0, "scale -1")]
    {
        let shape = &[1, 1, 1, width];
        let [query, key, value, output, log_sum_exp] = [0, 1, 2, 3, 4].map(|offset| View {
            buffer,
            dtype: DType::F32,
            offset,
            shape,
            strides: &[1; 4],
        });
        let operands = Attention {
            query,
            key,
            value,
            output,
            log_sum_exp,
            scale,
            causal: true,
            dropout: None,
        };
        let error = cpu.attention(operands).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
