//! `adam` and `sgd`.

use crate::accel::{AdamStep, AdamTensors, SgdStep, SgdTensors};
use crate::conformance::harness::{Case, LONG, Operand, Outcome, Real, Suite};

/// The new value, mean and mean square.
fn adam_reference(step: AdamStep, [value, gradient, m, v]: [Real; 4]) -> [Real; 3] {
    let g = gradient * step.gradient_scale + value * step.l2;
    let m = m + (g - m) * step.one_minus_beta1;
    let v = v * step.beta2 + g * g * step.one_minus_beta2;
    let denominator = v.sqrt() * step.root_correction + step.eps;
    [value * step.decay - m * step.step_size / denominator, m, v]
}

/// The new value and velocity.
fn sgd_reference(step: SgdStep, value: Real, gradient: Real, velocity: Option<Real>) -> [Real; 2] {
    let g = gradient * step.gradient_scale + value * step.l2;
    let Some(velocity) = velocity else { return [value - g * step.rate, Real::ANY] };
    let velocity = velocity * step.momentum + g;
    let direction = if step.nesterov { g + velocity * step.momentum } else { velocity };
    [value - direction * step.rate, velocity]
}

pub(super) fn check(suite: &Suite) -> Outcome {
    for method in [adam, sgd] {
        suite.property(60, &|case| {
            method(case, &(0..case.below(4)).map(|_| case.any_shape()).collect::<Vec<_>>())
        })?;
        suite.fixed(&|case| method(case, &[vec![5], vec![0], vec![LONG], vec![4096]]))?;
        suite.fixed(&|case| method(case, &vec![vec![3]; 150]))?;
    }
    Ok(())
}

fn adam(case: &Case, shapes: &[Vec<usize>]) -> Outcome {
    let step = AdamStep {
        gradient_scale: case.pick(&[0.37, 1.0]),
        l2: case.pick(&[0.0, 0.1]),
        one_minus_beta1: case.pick(&[0.1, 1.0]),
        beta2: 0.999,
        one_minus_beta2: 0.001,
        decay: case.pick(&[0.99, 1.0]),
        step_size: case.pick(&[0.1, 1e-3]),
        root_correction: case.pick(&[31.6, 1.0]),
        eps: case.pick(&[1e-8, 1e-3]),
    };
    let mut operands = Vec::new();
    for shape in shapes {
        // Small gradients are about as large as `eps`, and the first step has no history.
        let size = case.pick(&[1.0, 1e-3, 1e-8, 0.0]);
        let history = case.pick(&[size, size, 0.0]);
        let tensor = |name, low, high| case.dense(shape).holding(name, case.uniform(low, high));
        let (value, gradient) = (tensor("value", -1.0, 1.0), tensor("gradient", -size, size));
        let mean = tensor("mean", -history, history);
        let mean_square = tensor("mean_square", 0.0, history * history);
        let before = |index| [&value, &gradient, &mean, &mean_square].map(|x| x.values[index]);
        let after: Vec<_> =
            (0..value.values.len()).map(|index| adam_reference(step, before(index))).collect();
        let updated = |x: Operand, part: usize| x.becoming(after.iter().map(|all| all[part]));
        operands.extend([updated(value, 0), gradient, updated(mean, 1), updated(mean_square, 2)]);
    }
    case.verify_list(&format!("adam({step:?})"), &operands, &|kernels, views| {
        let parameters = views.as_chunks().0.iter().map(|&[value, gradient, mean, mean_square]| {
            AdamTensors { value, gradient, mean, mean_square }
        });
        kernels.adam(step, &parameters.collect::<Vec<_>>())
    })
}

fn sgd(case: &Case, shapes: &[Vec<usize>]) -> Outcome {
    let step = SgdStep {
        gradient_scale: case.pick(&[0.37, 1.0]),
        l2: case.pick(&[0.1, 0.0]),
        momentum: case.pick(&[0.9, 0.5]),
        nesterov: case.one_in(2),
        rate: case.pick(&[0.1, 1e-3]),
    };
    let (mut operands, mut have_velocity) = (Vec::new(), Vec::new());
    for shape in shapes {
        let tensor = |name| case.dense(shape).holding(name, case.uniform(-1.0, 1.0));
        let (value, gradient) = (tensor("value"), tensor("gradient"));
        let velocity = (!case.one_in(3)).then(|| tensor("velocity"));
        let update = |index: usize| {
            let velocity = velocity.as_ref().map(|velocity| velocity.values[index]);
            sgd_reference(step, value.values[index], gradient.values[index], velocity)
        };
        let after: Vec<_> = (0..value.values.len()).map(update).collect();
        let updated = |x: Operand, part: usize| x.becoming(after.iter().map(|all| all[part]));
        have_velocity.push(velocity.is_some());
        operands.extend([updated(value, 0), gradient]);
        operands.extend(velocity.map(|velocity| updated(velocity, 1)));
    }
    case.verify_list(&format!("sgd({step:?})"), &operands, &|kernels, mut views| {
        let mut parameters = Vec::new();
        for &has_velocity in &have_velocity {
            let of_parameter;
            (of_parameter, views) = views.split_at(2 + usize::from(has_velocity));
            parameters.push(SgdTensors {
                value: of_parameter[0],
                gradient: of_parameter[1],
                velocity: of_parameter.get(2).copied(),
            });
        }
        kernels.sgd(step, &parameters)
    })
}
