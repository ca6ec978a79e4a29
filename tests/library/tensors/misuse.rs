//! Wrong arguments give errors that name the operation and the shapes, and never a panic.

use std::cell::RefCell;
use std::collections::HashSet;

use gradmesh::nn::{Convolution, Embedding, Init, Linear, Param, Pooling};
use gradmesh::{DType, Device, Error, IGNORED_TARGET, Result, Tensor};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::{device, value};
use crate::support::assert_fails;

/// More elements than any memory holds. A broadcast or an empty tensor can still have this size.
const HUGE: usize = 1 << 44;

#[test]
fn errors_name_the_operation_and_what_is_wrong() -> Result<()> {
    let (device, other) = (device(), device());
    let zeros = |shape: &[usize]| Tensor::zeros(&device, shape).unwrap();
    let ids = |ids: &[u32]| Tensor::from_ids(&device, ids, &[ids.len()]).unwrap();
    let (x, row, heads) = (zeros(&[2, 3]), zeros(&[3]), |n, heads| zeros(&[1, n, heads, 4]));
    assert_fails(Tensor::from_slice(&device, &[0.0], &[2]), &["[2]", "2 values, not 1"]);
    assert_fails(x.add(&zeros(&[2])), &["add", "[2, 3]", "[2]"]);
    assert_fails(x.add(&Tensor::zeros(&other, &[3])?), &["add", "different devices"]);
    assert_fails(x.select(&row, &zeros(&[4, 3])), &["select", "[2, 3]", "[4, 3]"]);
    assert_fails(x.matmul(&x), &["matmul", "[2, 3]"]);
    assert_fails(x.sum_dim(-3), &["sum_dim", "[2, 3]", "dimension -3"]);
    assert_fails(x.clamp(1.0, f32::NAN), &["clamp", "NaN"]);
    assert_fails(x.rms_norm(&row, -1.0), &["rms_norm", "eps"]);
    assert_fails(x.item(), &["item", "[2, 3]"]);
    assert_fails(&ids(&[1]) * 2.0, &["mul", "u32", "to_dtype"]);
    assert_fails(Tensor::cat(&[], 0), &["cat", "no tensors"]);
    assert_fails(Tensor::cat(&[row.clone(), ids(&[1])], 0), &["cat", "dtype"]);
    assert_fails(Tensor::stack(&[row.clone(), zeros(&[4])], 0), &["stack", "[3]", "[4]"]);
    assert_fails(heads(2, 3).attention(&heads(2, 2), &heads(2, 2), false), &["multiple"]);
    assert_fails(heads(3, 1).attention(&heads(2, 1), &heads(2, 1), true), &["no key"]);
    assert_fails(x.embed(&row), &["embed", "from_ids"]);
    assert_fails(x.embed(&ids(&[0, 2])), &["embed", "id 2", "below 2"]);
    assert_fails(x.embed(&ids(&[IGNORED_TARGET])), &["embed", "id 4294967295"]);
    assert_fails(x.embed(&Tensor::full(&device, 5.0, &[1])?.to_dtype(DType::U32)?), &["id 5"]);
    assert_fails(x.cross_entropy(&ids(&[0, 3])), &["cross_entropy", "id 3", "below 3"]);

    let table = Param::from_tensor(&x)?;
    assert_fails(table.assign(&row), &["assign", "[3]", "[2, 3]"]);
    assert_fails(Embedding::from_param(table, Some(2)).forward(&ids(&[0])), &["padding id 2"]);
    assert_fails(Linear::new(&device, 4, 5).forward(&x), &["linear", "[2, 3]", "[5, 4]"]);
    Ok(())
}

#[test]
fn absurd_sizes_neither_panic_nor_hang() -> Result<()> {
    let device = device();
    assert_fails(Tensor::randn(&device, 0, &[HUGE]), &["out of memory"]);
    assert_fails(Tensor::zeros(&device, &[HUGE, HUGE]), &["larger than memory"]);
    let ids = Tensor::from_ids(&device, &[0], &[])?.broadcast_to(&[1 << 60])?;
    assert_fails(ids.to_ids(), &["out of memory"]);
    assert_fails(Tensor::cat(&vec![ids; 16], 0), &["larger than memory"]);
    let layer = Linear::new(&device, HUGE, HUGE);
    assert_eq!(layer.parameter_count(), usize::MAX);
    assert_fails(layer.weight.value(), &["larger than memory"]);
    assert!(value(&Param::new(&device, &[HUGE, 0], Init::Normal(1.0))).is_empty());
    Ok(())
}

#[derive(Clone, Debug)]
struct Operand {
    shape: Vec<usize>,
    dtype: DType,
    /// Whether it is one element, broadcast. One with a huge size always is.
    broadcast: bool,
    elsewhere: bool,
    element: u32,
}

impl Operand {
    fn make(&self, devices: &[Device; 2]) -> Result<Tensor> {
        let device = &devices[usize::from(self.elsewhere)];
        let stored =
            if self.broadcast || self.shape.contains(&HUGE) { &[][..] } else { &self.shape };
        let tensor = match self.dtype {
            DType::U32 => {
                Tensor::from_ids(device, &vec![self.element; stored.iter().product()], stored)?
            }
            dtype => {
                Param::from_tensor(&Tensor::randn(device, 0, stored)?)?.value()?.to_dtype(dtype)?
            }
        };
        tensor.broadcast_to(&self.shape)
    }
}

#[derive(Clone, Debug)]
struct Arguments {
    dim: isize,
    start: usize,
    count: usize,
    sizes: Vec<usize>,
    flag: bool,
}

impl Arguments {
    fn size(&self, index: usize, default: usize) -> usize {
        self.sizes.get(index).copied().unwrap_or(default)
    }

    fn convolution(&self) -> Convolution {
        let options = Convolution::new().stride([self.count, 1]).padding([self.start, 1]);
        options.dilation([1, self.size(0, 1)]).groups(self.size(1, 1))
    }

    fn pooling(&self) -> Pooling {
        Pooling::new([self.count, 1]).stride(self.size(0, 1)).padding([self.size(1, 0), 0])
    }
}

fn shape() -> impl Strategy<Value = Vec<usize>> {
    vec(prop_oneof![40 => 1..=2usize, 12 => 0..=4usize, 1 => Just(HUGE)], 0..=4)
}

/// Three operands. Their shapes are mostly cut from one, so that many calls get past the checks.
fn operands() -> impl Strategy<Value = [Operand; 3]> {
    let dtype = prop_oneof![4 => Just(DType::F32), 1 => Just(DType::BF16), 1 => Just(DType::U32)];
    let flags = (any::<bool>(), prop::bool::weighted(0.03));
    let one = (shape(), 0..8u8, dtype, flags, select(vec![0, 1, 3, IGNORED_TARGET]));
    (shape(), prop::array::uniform3(one)).prop_map(|(common, operands)| {
        operands.map(|(separate_shape, cut, dtype, (broadcast, elsewhere), element)| {
            let last = |count: usize| common[common.len().saturating_sub(count)..].to_vec();
            let shape = match cut {
                0 => separate_shape,
                1 => last(1),
                2 => last(2),
                3 => last(3),
                4 => common[..common.len().saturating_sub(1)].to_vec(),
                _ => common.clone(),
            };
            Operand { shape, dtype, broadcast, elsewhere, element }
        })
    })
}

fn arguments() -> impl Strategy<Value = Arguments> {
    let dim = prop_oneof![8 => -5..5isize, 1 => select(vec![isize::MIN, isize::MAX])];
    let number = || prop_oneof![8 => 0..4usize, 1 => select(vec![HUGE, usize::MAX])];
    (dim, number(), number(), vec(number(), 0..4), any::<bool>())
        .prop_map(|(dim, start, count, sizes, flag)| Arguments { dim, start, count, sizes, flag })
}

type Call = fn(&[Tensor; 3], &Arguments) -> Result<Tensor>;

fn calls() -> Vec<(&'static str, Call)> {
    macro_rules! methods {
        (|$b:ident, $c:ident, $with:ident| $($name:ident $arguments:tt),+) => {
            vec![$((stringify!($name), |[a, $b, $c], $with| {
                let _ = ($b, $c, $with);
                a.$name $arguments
            })),+]
        };
    }
    let mut calls: Vec<(&str, Call)> = methods! { |b, c, with|
        neg(), scale(2.0), affine(2.0, 1.0), powf(2.0), clamp(0.0, 1.0), exp(), swiglu(b),
        add(b), sub(b), mul(b), div(b), maximum(b), minimum(b), equal(b), less(b), select(b, c),
        sum(), mean(), sum_dim(with.dim), mean_dim(with.dim), max_dim(with.dim), min_dim(with.dim),
        softmax(with.dim), log_softmax(with.dim), reshape(&with.sizes), flatten(with.dim),
        unsqueeze(with.dim), squeeze(with.dim), permute(&with.sizes), transpose(with.dim, -1),
        broadcast_to(&with.sizes), narrow(with.dim, with.start, with.count), contiguous(),
        to_dtype(b.dtype()), matmul(b), linear(b, with.flag.then_some(c)), rms_norm(b, 0.1),
        layer_norm(b, with.flag.then_some(c), 0.1), attention(b, c, with.flag),
        rotary(&b.detach()), embed(b), cross_entropy(b), linear_cross_entropy_sum(b, c),
        mean_squared_error(b), conv2d(b, with.flag.then_some(c), with.convolution()),
        max_pool2d(with.pooling()), avg_pool2d(with.pooling())
    };
    calls.push(("split", |[a, ..], with| {
        Ok(a.split(&with.sizes, with.dim)?.pop().unwrap_or(a.clone()))
    }));
    calls
        .push(("chunk", |[a, ..], with| Ok(a.chunk(with.count, with.dim)?.remove(with.count - 1))));
    calls.push(("cat", |operands, with| Tensor::cat(&operands[..2], with.dim)));
    calls.push(("stack", |operands, with| Tensor::stack(&operands[..2], with.dim)));
    calls
}

fn is_too_large(error: &Error) -> bool {
    matches!(error, Error::OutOfMemory { .. }) || error.to_string().contains("larger than memory")
}

/// Whether the call worked. If so, its result must be readable and its backward must work too.
fn check(name: &str, result: Result<Tensor>) -> bool {
    let finished = result.map(|y| {
        assert_eq!(y.to_vec()?.len(), y.numel());
        if y.requires_grad() { y.backward_with(&y) } else { Ok(()) }
    });
    match &finished {
        Ok(Ok(())) => {}
        Ok(Err(error)) => assert!(is_too_large(error), "after {name}: {error}"),
        Err(error) => {
            let message = error.to_string();
            let clear = message.starts_with(&format!("{name}: ")) && message.contains('[');
            assert!(clear || is_too_large(error), "{name} gave: {message}");
        }
    }
    finished.is_ok()
}

#[test]
fn any_call_works_forward_and_backward_or_names_its_fault() {
    let (devices, calls) = ([device(), device()], calls());
    let never_worked = RefCell::new(calls.iter().map(|(name, _)| *name).collect::<HashSet<_>>());
    let config = Config {
        cases: 10_000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&(operands(), arguments()), |(operands, with)| {
        // A product over a huge broadcast dimension needs no memory, and would run for days.
        let is_vast = |x: &Operand| x.shape.contains(&HUGE) && !x.shape.contains(&0);
        let endless = is_vast(&operands[0]) && is_vast(&operands[1]);
        let is_product = |name: &str| name == "matmul" || name.starts_with("linear");
        for (name, call) in calls.iter().filter(|(name, _)| !(endless && is_product(name))) {
            // Backward frees a graph, so each call gets new operands.
            if let [Ok(a), Ok(b), Ok(c)] = operands.each_ref().map(|x| x.make(&devices))
                && check(name, call(&[a, b, c], &with))
            {
                never_worked.borrow_mut().remove(name);
            }
        }
        Ok(())
    });
    outcome.unwrap();
    assert_eq!(never_worked.into_inner(), HashSet::new());
}
