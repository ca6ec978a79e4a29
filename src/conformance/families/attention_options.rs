//! `attention_with_options` and its gradients. The reference is that of [`super::attention`].

use std::cell::Cell;

use super::attention::{Problem, both};
use super::dropout::any_mask;
use crate::DType;
use crate::accel::{AttentionOptions, DropoutMask, SampleBounds};
use crate::conformance::harness::{Case, Outcome, Suite};

impl Problem {
    /// With the default options. `sizes` are as for [`Problem::new`].
    fn batched(sizes: [usize; 6], causal: bool) -> Self {
        Self { options: Some(AttentionOptions::default()), ..Self::new(sizes, causal) }
    }

    /// Samples of these `lengths`, end to end.
    fn packed(lengths: &[usize], [heads, kv_heads, width]: [usize; 3], causal: bool) -> Self {
        let samples = SampleBounds::from_lengths(lengths.iter().copied()).expect("none is empty");
        let tokens = samples.tokens();
        let mut problem = Self::new([1, tokens, tokens, heads, kv_heads, width], causal);
        problem.options.get_or_insert_default().samples = Some(samples);
        problem
    }

    fn window(mut self, window: impl Into<Option<usize>>) -> Self {
        self.options.get_or_insert_default().window = window.into();
        self
    }

    fn soft_cap(mut self, cap: impl Into<Option<f32>>) -> Self {
        self.options.get_or_insert_default().soft_cap = cap.into();
        self
    }

    fn bf16(self) -> Self {
        Self { dtype: Some(DType::BF16), ..self }
    }

    /// With samples, the mask's pitch is the length of a padded batch that holds them.
    fn with_dropout(self, case: &Case) -> Self {
        let mask = any_mask(case);
        let longest = self.samples().and_then(|all| all.ranges().map(|sample| sample.len()).max());
        let padding = case.pick(&[3, 0, 70_001]);
        let row_pitch = longest.map_or(mask.row_pitch, |longest| longest as u32 + padding);
        Self { dropout: Some(DropoutMask { row_pitch, ..mask }), ..self }
    }

    fn check(self, case: &Case) -> Outcome {
        both(case, self, &case.uniform(-2.0, 2.0))
    }
}

pub(super) fn check(suite: &Suite) -> Outcome {
    heads_of_models_in_bf16(suite)?;
    random_options(suite)?;
    windows(suite)?;
    samples(suite)?;
    soft_caps(suite)?;
    all_options_together(suite)?;
    suite.skips.both_or_neither(["attention_with_options", "attention_with_options_backward"])
}

/// The widths that back ends have kernels of their own for, on more than one tile of 128 rows.
fn heads_of_models_in_bf16(suite: &Suite) -> Outcome {
    let check =
        |problem: &dyn Fn(&Case) -> Problem| suite.plain(&|case| problem(case).bf16().check(case));
    for width in [64, 32, 80, 96, 128, 256] {
        // Each is batch, queries, keys, heads and kv_heads, before the width.
        check(&|_| Problem::batched([1, 150, 150, 2, 1, width], true))?;
        check(&|_| Problem::batched([1, 70, 200, 2, 2, width], true).window(70))?;
        check(&|_| Problem::batched([2, 33, 70, 1, 1, width], false))?;
        check(&|case| {
            let problem = Problem::packed(&[131, 1, 40], [2, 1, width], true);
            problem.window(50).soft_cap(1.5).with_dropout(case)
        })?;
    }
    check(&|_| Problem::batched([2, 40, 70, 2, 1, 64], true).soft_cap(30.0))?;
    check(&|case| Problem::batched([2, 40, 70, 2, 1, 64], true).with_dropout(case))?;
    check(&|_| Problem::packed(&[3, 130, 64], [1, 1, 64], false))?;
    check(&|_| Problem::batched([1, 130, 130, 1, 1, 64], true).window(1))?;
    // As in generation, where no query sees the first keys.
    check(&|_| Problem::batched([2, 1, 400, 4, 2, 64], true).window(100))?;

    let small = |causal| Problem::batched([2, 19, 70, 2, 2, 64], causal).bf16();
    // Scores in the hundreds, of which a hidden one is often the largest.
    suite.plain(&|case| both(case, small(true), &case.uniform(-14.0, 14.0)))?;
    // Every score is so far below 0 that a column of zeros past the last key would outweigh them.
    let opposed = |case: &Case| {
        let (count, queries) = (Cell::new(0), 2 * 19 * 2 * 64);
        both(case, small(false), &|_| {
            if count.replace(count.get() + 1) < queries { 4.0 } else { -4.0 }
        })
    };
    suite.plain(&opposed)?;
    // A NaN spoils its own head, and no other.
    let one_nan = |index| if index == 0 { f64::NAN } else { (index % 7) as f64 / 4.0 };
    suite.plain(&|case| both(case, small(false), &one_nan))?;
    // Views that start anywhere in their buffers.
    suite.property(4, &|case| small(true).check(case))
}

fn random_options(suite: &Suite) -> Outcome {
    let check = |case: &Case, problem: Problem| {
        let window = case.pick(&[None, Some(1), Some(2), Some(5), Some(17), Some(usize::MAX)]);
        let window = window.filter(|_| problem.causal);
        let scale = case.pick(&[problem.scale, 1.0, 0.07]);
        let cap = case.pick(&[None, None, Some(0.5), Some(30.0)]);
        let problem = Problem { scale, ..problem }.window(window).soft_cap(cap);
        if case.one_in(3) { problem.with_dropout(case) } else { problem }.check(case)
    };
    suite.shapes(40, [2, 20, 3, 2], &|case, [batch, queries, group, kv_heads]| {
        let causal = !case.one_in(4);
        let keys = if causal { queries + case.pick(&[0, 0, 1, 5, 37]) } else { case.size(40) };
        let sizes = [batch, queries, keys, group * kv_heads, kv_heads, case.size(20)];
        check(case, Problem::batched(sizes, causal))
    })?;
    suite.shapes(40, [6, 3, 2], &|case, [samples, group, kv_heads]| {
        let lengths: Vec<_> = (0..samples).map(|_| case.size(case.pick(&[3, 12, 40]))).collect();
        let heads = [group * kv_heads, kv_heads, case.size(20)];
        check(case, Problem::packed(&lengths, heads, !case.one_in(3)))
    })
}

fn windows(suite: &Suite) -> Outcome {
    // Each is batch, queries, keys, heads, kv_heads and width.
    for (sizes, window) in [
        ([2, 300, 300, 2, 1, 6], 1),
        ([1, 600, 600, 3, 1, 4], 7),
        ([1, 200, 200, 2, 2, 64], 32),
        ([2, 130, 130, 1, 1, 8], 65),
        ([1, 530, 530, 1, 1, 3], 270),
        ([1, 90, 90, 2, 1, 8], 89),
        // As in generation, where no query sees the first keys.
        ([2, 1, 1100, 4, 2, 8], 1),
        ([2, 1, 1100, 6, 2, 64], 513),
        ([1, 3, 900, 2, 1, 16], 300),
        ([1, 270, 700, 2, 1, 5], 40),
    ] {
        suite.fixed(&|case| Problem::batched(sizes, true).window(window).check(case))?;
    }
    suite.plain(&|case| Problem::batched([1, 4099, 4099, 1, 1, 1], true).window(2).check(case))?;
    // Scores in the hundreds, of which a hidden one is often the largest.
    let problem = || Problem::batched([1, 70, 100, 2, 1, 6], true).window(9);
    suite.fixed(&|case| both(case, problem(), &case.uniform(-14.0, 14.0)))
}

fn samples(suite: &Suite) -> Outcome {
    let many_short: Vec<_> = (0..70).map(|index| 1 + index * 7 % 11).collect();
    for causal in [true, false] {
        // Each has lengths, and then heads, kv_heads and width.
        for (lengths, heads) in [
            (&[1][..], [2, 1, 4]),
            (&[70], [2, 2, 8]),
            (&[32, 64, 1, 31, 128], [2, 1, 16]),
            (&[3, 270, 1, 1, 130, 65, 2], [1, 1, 3]),
            (&[33, 5, 47], [6, 2, 64]),
            (&many_short, [3, 1, 8]),
        ] {
            suite.fixed(&|case| Problem::packed(lengths, heads, causal).check(case))?;
        }
        let problem = || Problem::packed(&[40, 3, 29], [2, 1, 6], causal);
        suite.fixed(&|case| both(case, problem(), &case.uniform(-14.0, 14.0)))?;
        suite.fixed(&|case| problem().with_dropout(case).check(case))?;
    }
    let very_many: Vec<_> = (0..2001).map(|index| 1 + index % 2).collect();
    suite.plain(&|case| Problem::packed(&very_many, [1, 1, 1], true).check(case))
}

fn soft_caps(suite: &Suite) -> Outcome {
    for (cap, causal) in [(0.25, true), (5.0, false), (50.0, true)] {
        let problem = || Problem::batched([2, 40, 70, 2, 1, 6], causal).soft_cap(cap);
        suite.fixed(&|case| problem().check(case))?;
        // Scores so far past the cap that a tanh made of exponentials overflows.
        suite.plain(&|case| both(case, problem(), &case.uniform(-14.0, 14.0)))?;
    }
    // A NaN spoils its own head, and no other. The cap does not make a number of it.
    let one_nan = |index| if index == 0 { f64::NAN } else { (index % 7) as f64 / 4.0 };
    let problem = || Problem::batched([2, 9, 19, 2, 2, 6], false).soft_cap(2.0);
    suite.fixed(&|case| both(case, problem(), &one_nan))
}

fn all_options_together(suite: &Suite) -> Outcome {
    // Each has lengths, then heads, kv_heads and width, and then the window.
    for (lengths, heads, window) in [
        (&[290, 1, 37, 140][..], [4, 2, 8], 50),
        (&[9, 41, 2], [2, 1, 257], 35),
        (&[35, 6], [1, 1, 511], 20),
        (&[5, 37], [2, 1, 512], 12),
    ] {
        let problem = |case: &Case| {
            Problem::packed(lengths, heads, true).window(window).soft_cap(1.5).with_dropout(case)
        };
        suite.fixed(&|case| problem(case).check(case))?;
        // Chance seldom makes every operand bf16, which is how a model has them.
        suite.plain(&|case| problem(case).bf16().check(case))?;
    }
    suite.fixed(&|case| {
        let problem = Problem::batched([2, 270, 300, 4, 2, 8], true).window(33).soft_cap(1.5);
        problem.with_dropout(case).bf16().check(case)
    })
}
