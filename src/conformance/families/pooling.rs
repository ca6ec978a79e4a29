//! `pool` and its gradient.

use crate::DType;
use crate::accel::{Pooler, Pooling, Target};
use crate::conformance::harness::{Case, LONG, Operand, Outcome, Real, Suite, sum};

type Source<'a> = &'a dyn Fn(usize) -> f64;

struct Problem {
    options: Pooling,
    input: [usize; 4],
    output: [usize; 4],
    /// For each result, the indices in the input of its window, in order and with no padding.
    windows: Vec<Vec<usize>>,
}

impl Problem {
    fn new(options: Pooling, input: [usize; 4]) -> Self {
        let (Pooling { kernel, stride, padding, .. }, [batch, channels, height, width]) =
            (options, input);
        let count =
            |axis: usize| (input[2 + axis] + 2 * padding[axis] - kernel[axis]) / stride[axis];
        let output @ [_, _, rows, columns] = [batch, channels, count(0) + 1, count(1) + 1];
        let span = |axis: usize, window: usize| {
            let (start, end) = (window * stride[axis], window * stride[axis] + kernel[axis]);
            start.saturating_sub(padding[axis])..input[2 + axis].min(end - padding[axis])
        };
        let window = |y: usize| {
            let first = y / columns / rows * height;
            let line = |row| span(1, y % columns).map(move |column| (first + row) * width + column);
            span(0, y / columns % rows).flat_map(line).collect()
        };
        Self { options, input, output, windows: (0..output.iter().product()).map(window).collect() }
    }

    fn random(case: &Case, [batch, channels]: [usize; 2]) -> Self {
        let kernel = [case.size(5), case.size(5)];
        let stride = kernel.map(|kernel| case.pick(&[kernel, 1, 2, 2, 3, 6]));
        let padding = kernel.map(|kernel| case.below(kernel / 2 + 1));
        let size = |axis: usize, most| (kernel[axis] - 2 * padding[axis]).max(1) + case.below(most);
        let options = Pooling::new(kernel).stride(stride).padding(padding);
        Self::new(options, [batch, channels, size(0, 9), size(1, case.pick(&[4, 20, 80]))])
    }

    /// The index in `x` of each window's winner.
    fn winners(&self, x: &Operand) -> Vec<usize> {
        let later = |best: usize, index: usize| {
            let value = x.values[index].value;
            if value > x.values[best].value || value.is_nan() { index } else { best }
        };
        self.windows.iter().flat_map(|window| window.iter().copied().reduce(later)).collect()
    }
}

pub(super) fn check(suite: &Suite) -> Outcome {
    let plain = |case: &Case, problem: &Problem| {
        maximum(case, problem, &case.uniform(-3.0, 1.0))?;
        average(case, problem, &case.uniform(-3.0, 1.0))
    };
    suite.shapes(80, [3, 4], &|case, planes| plain(case, &Problem::random(case, planes)))?;
    let (infinity, nan) = (f64::INFINITY, f64::NAN);
    for values in
        [&[-1.0, 2.0][..], &[-0.0, 0.0], &[-infinity], &[-infinity, -2.0, -2.0, 1.0, infinity, nan]]
    {
        suite.property(12, &|case| {
            let problem = Problem::random(case, [2, 2]);
            maximum(case, &problem, &case.among(values))?;
            average(case, &problem, &case.among(values))
        })?;
        // A GPU shares a window this large among threads.
        let wide = Problem::new(Pooling::new([9, 13]).stride(5).padding(4), [1, 2, 12, 17]);
        suite.fixed(&|case| maximum(case, &wide, &case.among(values)))?;
    }
    let large = [
        (Pooling::new(3).stride(2).padding(1), [2, 5, 67, 70]),
        (Pooling::new(7), [3, 300, 7, 7]),
        (Pooling::new([1, 2]), [LONG, 1, 1, 2]),
        (Pooling::new([2, 1]).stride(1), [1, 1, LONG, 1]),
        (Pooling::new(3).stride(2).padding(1), [1, 1, 300, 301]),
        (Pooling::new([1, 3]).stride(2).padding([0, 1]), [1, 1, 1, 2 * LONG]),
        (Pooling::new([260, 259]), [1, 2, 260, 259]),
        (Pooling::new([1, LONG]).stride(1), [1, 1, 1, LONG + 1]),
    ];
    large.into_iter().try_for_each(|(options, input)| {
        let problem = Problem::new(options, input);
        suite.fixed(&|case| plain(case, &problem))
    })
}

fn maximum(case: &Case, problem: &Problem, source: Source) -> Outcome {
    let Problem { options, input, output, .. } = *problem;
    let x = case.dense(&input).holding("x", source);
    let indices = problem.winners(&x);
    let place = |window: usize| (indices[window] % (input[2] * input[3])) as f64;
    let out = case.dense(&output).output("out", indices.iter().map(|&index| x.values[index]));
    let places = (0..indices.len()).map(|window| Real::exact(place(window)));
    let winners = case.dense(&output).of(DType::U32).output("winners", places);
    case.verify(
        format!("pool(Max, {options})"),
        [x, out, winners],
        |kernels, [x, out, winners]| kernels.pool(Pooler::Max { winners }, options, x, out),
    )?;

    let (dy, accumulate) = (case.dense(&output).holding("dy", source), case.one_in(2));
    let dx = gradient(case, problem, accumulate, indices.iter().copied().zip(dy.values.clone()));
    let winners = case.dense(&output).of(DType::U32).holding("winners", place);
    let method = format!("pool_backward(Max, {options}, accumulate: {accumulate})");
    case.verify(method, [dy, winners, dx], |kernels, [dy, winners, view]| {
        kernels.pool_backward(Pooler::Max { winners }, options, dy, Target { view, accumulate })
    })
}

fn average(case: &Case, problem: &Problem, source: Source) -> Outcome {
    let Problem { options, input, output, ref windows } = *problem;
    let area = (options.kernel[0] * options.kernel[1]) as f64;
    let x = case.dense(&input).holding("x", source);
    let means =
        windows.iter().map(|window| sum(window.iter().map(|&index| x.values[index] / area)));
    let out = case.dense(&output).output("out", means);
    case.verify(format!("pool(Average, {options})"), [x, out], |kernels, [x, out]| {
        kernels.pool(Pooler::Average, options, x, out)
    })?;

    let (dy, accumulate) = (case.dense(&output).holding("dy", source), case.one_in(2));
    let shares = (windows.iter().zip(&dy.values))
        .flat_map(|(window, &dy)| window.iter().map(move |&index| (index, dy / area)));
    let dx = gradient(case, problem, accumulate, shares);
    let method = format!("pool_backward(Average, {options}, accumulate: {accumulate})");
    case.verify(method, [dy, dx], |kernels, [dy, view]| {
        kernels.pool_backward(Pooler::Average, options, dy, Target { view, accumulate })
    })
}

/// The input's gradient, from its terms and the index that each is for.
fn gradient(
    case: &Case,
    problem: &Problem,
    accumulate: bool,
    terms: impl Iterator<Item = (usize, Real)>,
) -> Operand {
    let mut sorted = vec![Vec::new(); problem.input.iter().product()];
    terms.for_each(|(index, term)| sorted[index].push(term));
    case.dense(&problem.input).target("dx", accumulate, sorted.into_iter().map(sum).collect())
}
