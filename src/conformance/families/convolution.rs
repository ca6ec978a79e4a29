//! `convolution` and its gradients.

use crate::accel::{Convolution, Target};
use crate::conformance::harness::{Case, LONG, Operand, Outcome, Real, Suite, sum};

#[derive(Clone, Copy)]
struct Problem {
    batch: usize,
    /// The input and output channels of one group.
    channels: [usize; 2],
    image: [usize; 2],
    kernel: [usize; 2],
    options: Convolution,
}

impl Problem {
    fn random(case: &Case, [batch, inputs, outputs]: [usize; 3], most_size: usize) -> Self {
        let pair = |options: &[usize]| [case.pick(options), case.pick(options)];
        let options = Convolution::new()
            .stride(pair(&[1, 1, 1, 2, 2, 3, 4]))
            .padding(pair(&[0, 0, 1, 1, 2, 5]))
            .dilation(pair(&[1, 1, 1, 2, 3]))
            .groups(case.pick(&[1, 1, 2, 3]));
        let kernel = pair(&[1, 2, 3, 3, 5]);
        let image = [0, 1].map(|axis| {
            let reach = (kernel[axis] - 1) * options.dilation[axis];
            reach.saturating_sub(2 * options.padding[axis]) + case.size(most_size)
        });
        Self { batch, channels: [inputs, outputs], image, kernel, options }
    }

    /// Of the input, the weight and the result.
    fn shapes(self) -> [[usize; 4]; 3] {
        let Self { batch, channels: [inputs, outputs], image, kernel, options } = self;
        let Convolution { stride, padding, dilation, groups, .. } = options;
        let [rows, columns] = [0, 1].map(|axis| {
            let reach = (kernel[axis] - 1) * dilation[axis];
            (image[axis] + 2 * padding[axis] - reach - 1) / stride[axis] + 1
        });
        [
            [batch, groups * inputs, image[0], image[1]],
            [groups * outputs, inputs, kernel[0], kernel[1]],
            [batch, groups * outputs, rows, columns],
        ]
    }

    /// For each product that is not with padding, its indices in the input, weight and result.
    fn products(self) -> Vec<[usize; 3]> {
        let Self { batch, channels: [inputs, outputs], image, kernel, options } = self;
        let [[_, channels, ..], _, [_, filters, rows, columns]] = self.shapes();
        let place = |axis: usize, window: usize, tap: usize| {
            let padded = window * options.stride[axis] + tap * options.dilation[axis];
            padded.checked_sub(options.padding[axis]).filter(|&place| place < image[axis])
        };
        let (taps, mut products) = (kernel[0] * kernel[1], Vec::new());
        for y in 0..batch * filters * rows * columns {
            let (plane, row, column) = (y / columns / rows, y / columns % rows, y % columns);
            let filter = plane % filters;
            let first = plane / filters * channels + filter / outputs * inputs;
            for tap in 0..taps {
                let (down, across) = (tap / kernel[1], tap % kernel[1]);
                if let (Some(row), Some(column)) = (place(0, row, down), place(1, column, across)) {
                    products.extend((0..inputs).map(|input| {
                        let x = ((first + input) * image[0] + row) * image[1] + column;
                        [x, (filter * inputs + input) * taps + tap, y]
                    }));
                }
            }
        }
        products
    }
}

pub(super) fn check(suite: &Suite) -> Outcome {
    let random = |case: &Case, problem| all_three(case, problem, &case.uniform(-1.0, 1.0));
    suite.shapes(120, [3, 4, 7], &|case, sizes| random(case, Problem::random(case, sizes, 9)))?;
    suite.property(20, &|case| {
        random(case, Problem::random(case, [2, 3, 6].map(|most| case.size(most)), 40))
    })?;

    let (plain, same) = (Convolution::new(), Convolution::new().padding(1));
    let problem = |(batch, channels, image, kernel, options)| Problem {
        batch,
        channels,
        image,
        kernel,
        options,
    };
    let blocks = [
        (2, [47, 19], [5, 7], [3, 3], same),
        (1, [3, 270], [5, 5], [2, 2], plain),
        (1, [270, 5], [6, 5], [2, 2], plain.stride(2)),
        (3, [1, 1], [13, 14], [3, 3], same.groups(70)),
        (2, [1, 2], [37, 70], [3, 3], same.stride(2).groups(3)),
        (5, [2, 5], [31, 33], [3, 3], same),
        (1, [3, 5], [40, 38], [7, 7], plain.stride(2).padding(3)),
        (2, [2, 5], [16, 24], [8, 8], plain.stride(8)),
        (1, [1, 2], [23, 22], [21, 21], plain),
        (3, [2, 3], [4, 5], [4, 5], plain.stride(2).groups(2)),
        (3, [33, 17], [9, 9], [1, 1], plain.groups(2)),
        (3, [9, 7], [5, 6], [1, 1], plain),
    ];
    for sizes in blocks {
        suite.fixed(&|case| random(case, problem(sizes)))?;
    }
    let long = [
        (LONG, [1, 1], [1, 2], [1, 2], plain),
        (1, [1, 1], [1, 2], [1, 2], plain.groups(LONG)),
        (1, [LONG, 1], [1, 2], [1, 1], plain),
        (1, [1, LONG], [1, 2], [1, 1], plain),
        (1, [1, 2], [LONG, 1], [2, 1], plain),
        (1, [1, 1], [1, LONG], [1, LONG], plain),
        // One row, and one plane, that a small binding does not hold.
        (1, [1, 1], [1, 2 * LONG], [1, 3], plain.stride(2).padding([0, 1])),
        (1, [2, 1], [300, 301], [3, 2], same.stride([3, 2]).dilation([2, 1])),
    ];
    for sizes in long {
        suite.plain(&|case| random(case, problem(sizes)))?;
    }
    // A NaN reaches only the results that it is a factor of, wherever a kernel's vectors end.
    for options in [plain, plain.stride(2), plain.stride([3, 1]).dilation(2).groups(2)] {
        let one_nan = |index| if index == 97 { f64::NAN } else { (index % 5) as f64 };
        let problem = problem((3, [2, 3], [8, 9], [2, 3], options));
        suite.fixed(&|case| all_three(case, problem, &one_nan))?;
    }
    Ok(())
}

/// `source` fills the input and the result's gradient.
fn all_three(case: &Case, problem: Problem, source: &dyn Fn(usize) -> f64) -> Outcome {
    let (options, shapes, products) = (problem.options, problem.shapes(), problem.products());
    let x = || case.dense(&shapes[0]).holding("x", source);
    let weight = || case.dense(&shapes[1]).holding("weight", case.uniform(-1.0, 1.0));
    let dy = || case.dense(&shapes[2]).holding("dy", source);
    // The terms of each element of one of the three, from the other two.
    let terms = |target: usize, factors: [(usize, &Operand); 2]| {
        let mut terms = vec![Vec::new(); shapes[target].iter().product()];
        for indices in &products {
            let [a, b] = factors.map(|(which, operand)| operand.values[indices[which]]);
            terms[indices[target]].push(a * b);
        }
        terms.into_iter()
    };

    let (input, filters, [_, outputs, rows, columns]) = (x(), weight(), shapes[2]);
    let bias =
        (!case.one_in(2)).then(|| case.dense(&[outputs]).holding("bias", case.uniform(-2.0, 2.0)));
    let expected = terms(2, [(0, &input), (1, &filters)]).enumerate().map(|(index, terms)| {
        let bias = bias.as_ref().map(|bias| bias.values[index / (rows * columns) % outputs]);
        sum(terms.into_iter().chain(bias))
    });
    let out = case.dense(&shapes[2]).output("out", expected);
    let operands: Vec<_> = [input, filters, out].into_iter().chain(bias).collect();
    case.verify_list(&format!("convolution({options})"), &operands, &|kernels, views| {
        kernels.convolution(options, views[0], views[1], views.get(3).copied(), views[2])
    })?;

    let (filters, gradient, accumulate) = (weight(), dy(), case.one_in(2));
    let expected: Vec<Real> = terms(0, [(1, &filters), (2, &gradient)]).map(sum).collect();
    let dx = case.dense(&shapes[0]).target("dx", accumulate, expected);
    let method = format!("convolution_input_gradient({options}, accumulate: {accumulate})");
    case.verify(method, [filters, gradient, dx], |kernels, [weight, dy, view]| {
        kernels.convolution_input_gradient(options, weight, dy, Target { view, accumulate })
    })?;

    let (input, gradient, accumulate) = (x(), dy(), case.one_in(2));
    let expected = terms(1, [(0, &input), (2, &gradient)]).map(sum).collect();
    let dweight = case.dense(&shapes[1]).target("dweight", accumulate, expected);
    let method = format!("convolution_weight_gradient({options}, accumulate: {accumulate})");
    case.verify(method, [input, gradient, dweight], |kernels, [x, dy, view]| {
        kernels.convolution_weight_gradient(options, x, dy, Target { view, accumulate })
    })
}
