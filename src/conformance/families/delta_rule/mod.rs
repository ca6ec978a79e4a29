//! `gated_delta_rule` and its gradients.

mod reference;

use reference::{Inputs, Step};

use super::causal_conv::Batch;
use crate::accel::{DeltaHeads, DeltaInputs};
use crate::conformance::harness::{Case, Operand, Outcome, Real, Suite};

/// Error bounds that are carried through a recurrence grow without limit, though its errors do not.
/// So a result may stray by this share of the largest of its operand.
const TOLERANCE: f64 = 2e-5;

struct Problem {
    heads: DeltaHeads,
    batch: Batch,
    /// Each token's log decay is one of these.
    log_decays: &'static [f64],
    /// The range of the packed input's values.
    values: [f64; 2],
    /// Whether it goes on from a given state, and so has no backward pass.
    is_carried: bool,
}

impl Problem {
    /// With decays that let the state outlive a chunk.
    fn new(batch: Batch, [key_heads, group, key_width, value_width]: [usize; 4]) -> Self {
        let heads = DeltaHeads::new(key_heads, key_heads * group, key_width, value_width);
        let log_decays = &[0.0, -1e-3, -0.01, -0.03];
        Self { heads, batch, log_decays, values: [-2.0, 2.0], is_carried: false }
    }

    fn carried(self) -> Self {
        Self { is_carried: true, ..self }
    }
}

pub(super) fn check(suite: &Suite) -> Outcome {
    let check = |problem: Problem| suite.plain(&|case| problem.check(case));
    // Each is the key heads, the value heads for each of those, and the two widths.
    let (small, one) = ([2, 2, 8, 12], [1, 1, 8, 4]);
    for (batch, positions, key_heads) in [(0, 2, 1), (2, 0, 1), (2, 2, 0)] {
        let problem = || Problem::new(Batch::rows(batch, positions), [key_heads, 2, 4, 4]);
        check(problem())?;
        check(problem().carried())?;
    }
    suite.property(3, &|case| {
        let batch = Batch::rows(case.size(2), case.size(80));
        let problem =
            Problem::new(batch, [case.size(2), case.size(3), 2 + case.size(9), case.size(9)]);
        Problem { is_carried: case.one_in(3), ..problem }.check(case)
    })?;
    check(Problem::new(Batch::rows(2, 197), [1, 2, 8, 12]))?;
    // Samples that start inside chunks, and at their edges counted from either end.
    let packed = Problem::new(Batch::packed(&[6, 1, 57, 6, 70, 1, 57]), small);
    suite.plain(&|case| packed.check(case))?;
    suite.plain_bf16(&|case| packed.check(case))?;
    for positions in [1, 70] {
        check(Problem::new(Batch::rows(2, positions), small).carried())?;
    }
    // A real model's heads, and more heads than a GPU takes at once.
    check(Problem::new(Batch::rows(1, 35), [1, 1, 128, 128]))?;
    let many = || Problem::new(Batch::rows(35, 2), [8, 2, 4, 4]);
    check(many())?;
    check(many().carried())?;

    // Decays that underflow within a chunk, beside weak ones that must keep their precision.
    for log_decays in [&[-50.0, -0.01, -0.02, -0.1][..], &[-20.0], &[-1e30, -0.5, -0.01]] {
        check(Problem { log_decays, ..Problem::new(Batch::rows(1, 70), one) })?;
    }
    // Keys that are nearly alike, whose triangular system has huge powers; keys that the norm's
    // epsilon outweighs; and zeros.
    for values in [[1.0, 1.5], [-1e-3, 1e-3], [0.0, 0.0]] {
        check(Problem { values, ..Problem::new(Batch::rows(1, 70), one) })?;
    }
    suite.skips.both_or_neither(["gated_delta_rule", "gated_delta_rule_backward"])
}

fn values(operand: &Operand) -> Vec<f64> {
    operand.values.iter().map(|x| x.value).collect()
}

fn tolerated(values: Vec<f64>) -> impl Iterator<Item = Real> {
    let error = TOLERANCE * values.iter().fold(0.0, |largest, x| x.abs().max(largest));
    values.into_iter().map(move |value| Real { value, error })
}

impl Problem {
    /// The outputs and the gradients. It updates `states`, which has one for each row and head.
    fn solve(&self, inputs: &Inputs, dy: &[f64], states: &mut [f64]) -> (Vec<f64>, Inputs) {
        let (heads, places, positions) = (self.heads, &self.batch.places, self.batch.sizes[1]);
        let (mut out, mut steps) = (Vec::new(), Vec::new());
        for (token, &place) in places.iter().enumerate() {
            let of_row =
                states.chunks_mut(heads.state_len()).skip(token / positions * heads.value_heads);
            for (head, state) in of_row.take(heads.value_heads).enumerate() {
                if place == 0 && !self.is_carried {
                    state.fill(0.0);
                }
                let step = Step::new(heads, inputs, [token, head], state);
                state.copy_from_slice(&step.state);
                out.extend(step.output());
                steps.push((place, head, step));
            }
        }
        let mut gradients = inputs.each_ref().map(|input| vec![0.0; input.len()]);
        let mut dstates = vec![vec![0.0; heads.state_len()]; heads.value_heads];
        for (place, head, step) in steps.into_iter().rev() {
            step.backward(inputs, dy, &mut dstates[head], &mut gradients);
            if place == 0 {
                dstates[head].fill(0.0);
            }
        }
        (out, gradients)
    }

    fn check(&self, case: &Case) -> Outcome {
        let Self { heads, batch: Batch { sizes: [batch, positions], ref samples, .. }, .. } = *self;
        let shapes = [heads.packed_width(), heads.value_heads, heads.value_heads]
            .map(|width| self.batch.shape(width));
        let out_shape = [batch, positions, heads.value_heads, heads.value_width];
        let state_shape = [batch, heads.value_heads, heads.key_width, heads.value_width];
        let inputs = [
            case.dense(&shapes[0]).holding("packed", case.uniform(self.values[0], self.values[1])),
            case.dense(&shapes[1]).holding("log_decay", case.among(self.log_decays)),
            case.dense(&shapes[2]).holding("beta", case.uniform(0.0, 1.0)),
        ];
        let dy = case.dense(&out_shape).holding("dy", case.uniform(-2.0, 2.0));
        let state = case.dense(&state_shape).holding("state", case.uniform(-1.0, 1.0));
        let mut states = values(&state);
        let (out, gradients) =
            self.solve(&inputs.each_ref().map(values), &values(&dy), &mut states);

        let mut operands = Vec::from(inputs);
        operands.push(case.dense(&out_shape).output("out", tolerated(out)));
        operands.extend(self.is_carried.then(|| state.becoming(tolerated(states))));
        let settings = format!("({heads:?}, {samples:?})");
        case.verify_list(&format!("gated_delta_rule{settings}"), &operands, &|kernels, views| {
            let inputs = DeltaInputs::new(views[0], views[1], views[2]);
            kernels.gated_delta_rule(
                heads,
                samples.clone(),
                inputs,
                views.get(4).copied(),
                views[3],
            )
        })?;
        if self.is_carried {
            return Ok(());
        }
        operands[3] = dy;
        for ((name, shape), gradient) in
            ["dpacked", "dlog_decay", "dbeta"].into_iter().zip(shapes).zip(gradients)
        {
            operands.push(case.dense(&shape).output(name, tolerated(gradient)));
        }
        let method = format!("gated_delta_rule_backward{settings}");
        case.verify_list(&method, &operands, &|kernels, views| {
            let [inputs, gradients] =
                [0, 4].map(|at| DeltaInputs::new(views[at], views[at + 1], views[at + 2]));
            kernels.gated_delta_rule_backward(heads, samples.clone(), inputs, views[3], gradients)
        })
    }
}
