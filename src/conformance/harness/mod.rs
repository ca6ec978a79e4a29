//! Makes cases, runs them and judges their results.

mod case;
mod operand;
mod real;
mod skips;
mod verify;

use std::cell::Cell;

use proptest::prelude::{TestCaseError, any};
use proptest::test_runner::{Config, RngSeed, TestError, TestRunner};

use crate::accel::{Accelerator, AnyBuffer};
use crate::{DType, Device};

pub(crate) use case::Case;
pub(crate) use operand::{Layout, Operand};
pub(crate) use real::{Real, dot, largest, sum};
pub(crate) use skips::Skips;

use crate::conformance::Failure;

pub(crate) type Outcome = Result<(), Failure>;
pub(crate) type Kernels<'a> = &'a dyn Accelerator<Buffer = AnyBuffer>;

/// More than the 65,535 workgroups that a GPU launches along one axis, and odd.
pub(crate) const LONG: usize = 66_001;
/// The length of the list of choices that makes one case.
const CHOICES: usize = 160;
/// Enough for a binary search on every choice.
const SHRINK_STEPS: u32 = 20 * CHOICES as u32;

pub(crate) struct Suite<'a> {
    pairs: &'a [[Device; 2]],
    pub skips: Skips,
    /// Gives each group of cases a seed of its own.
    seeds_used: Cell<u64>,
}

impl<'a> Suite<'a> {
    pub fn new(pairs: &'a [[Device; 2]], skips: Skips) -> Self {
        Self { pairs, skips, seeds_used: Cell::new(0) }
    }

    fn next_seed(&self) -> u64 {
        self.seeds_used.replace(self.seeds_used.get() + 1)
    }

    /// Runs a check of `methods` that handles its own buffers.
    pub fn each_device(
        &self,
        methods: &str,
        check: fn(Kernels) -> Result<(), Box<dyn std::error::Error>>,
    ) -> Outcome {
        self.pairs.iter().try_for_each(|[device, _]| {
            check(device.kernels())
                .map_err(|problem| Failure(format!("{methods} on {}: {problem}", device.name())))
        })
    }

    /// Runs `check` with the first of every choice: f32 views that are contiguous and aligned.
    pub fn plain(&self, check: &dyn Fn(&Case) -> Outcome) -> Outcome {
        check(&Case::new(self, self.next_seed(), vec![0]))
    }

    /// Like [`plain`](Self::plain) in bf16, as a model's activations are. Back ends tune for those.
    pub fn plain_bf16(&self, check: &dyn Fn(&Case) -> Outcome) -> Outcome {
        let mut case = Case::new(self, self.next_seed(), vec![0]);
        case.dtype = Some(DType::BF16);
        check(&case)
    }

    /// Runs `check` plainly, and then once with random choices.
    pub fn fixed(&self, check: &dyn Fn(&Case) -> Outcome) -> Outcome {
        self.plain(check)?;
        self.run_random(1, 0, check)
    }

    /// Runs `check` with `cases` lists of random choices.
    pub fn property(&self, cases: u32, check: &dyn Fn(&Case) -> Outcome) -> Outcome {
        self.run_random(cases, SHRINK_STEPS, check)
    }

    /// Runs `check` with each dimension empty in turn, and on random shapes up to `most`.
    pub fn shapes<const RANK: usize>(
        &self,
        cases: u32,
        most: [usize; RANK],
        check: &dyn Fn(&Case, [usize; RANK]) -> Outcome,
    ) -> Outcome {
        for empty in 0..RANK {
            let shape = std::array::from_fn(|dim| if dim == empty { 0 } else { 2 });
            self.fixed(&|case| check(case, shape))?;
        }
        self.property(cases, &|case| check(case, most.map(|most| case.size(most))))
    }

    /// Runs the check of a row-wise kernel on every kind of `[rows, width]`.
    pub fn rows(&self, check: &dyn Fn(&Case, [usize; 2]) -> Outcome) -> Outcome {
        self.shapes(40, [9, 140], check)?;
        let large = [[37, 1024], [5, 1031], [2, LONG], [LONG, 2]];
        large.into_iter().try_for_each(|shape| self.fixed(&|case| check(case, shape)))
    }

    fn run_random(
        &self,
        cases: u32,
        max_shrink_iters: u32,
        check: &dyn Fn(&Case) -> Outcome,
    ) -> Outcome {
        let seed = self.next_seed();
        let config = Config {
            cases,
            max_shrink_iters,
            rng_seed: RngSeed::Fixed(seed),
            failure_persistence: None,
            ..Config::default()
        };
        let lists = proptest::collection::vec(any::<u8>(), CHOICES);
        let result = TestRunner::new(config).run(&lists, |choices| {
            check(&Case::new(self, seed, choices)).map_err(|failure| TestCaseError::fail(failure.0))
        });
        result.map_err(|(TestError::Fail(reason, _) | TestError::Abort(reason))| {
            Failure(reason.to_string())
        })
    }
}
