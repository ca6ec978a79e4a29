//! `attention` and its gradients.

use gradmesh::DType;
use gradmesh::accel::{AnyBuffer, Attention, AttentionGradients, DropoutMask, View};

use crate::harness::{Case, LONG, Layout, Operand, Outcome, Real, Suite, dot, largest, sum};

#[derive(Clone, Copy)]
struct Problem {
    batch: usize,
    queries: usize,
    keys: usize,
    heads: usize,
    kv_heads: usize,
    width: usize,
    scale: f32,
    causal: bool,
    dropout: Option<DropoutMask>,
    /// Of every operand but the statistics. Without it, each is chosen by chance.
    dtype: Option<DType>,
}

/// One query of one head, and its place in each operand.
struct Query {
    /// Its row of the queries, the output and their gradients.
    row: usize,
    /// Its element of the log-sum-exp.
    statistic: usize,
    /// The rows of the keys and values that it sees.
    seen: Vec<usize>,
}

impl Problem {
    fn new([batch, queries, keys, heads, kv_heads, width]: [usize; 6], causal: bool) -> Self {
        let scale = 1.0 / (width as f32).sqrt();
        Self {
            batch,
            queries,
            keys,
            heads,
            kv_heads,
            width,
            scale,
            causal,
            dropout: None,
            dtype: None,
        }
    }

    /// What dropout multiplies the weight of `key` by, for the query with this `statistic`.
    fn factor(self, statistic: usize, key: usize) -> f32 {
        let rows = self.heads * self.queries;
        let [sample, row, column] = [statistic / rows, statistic % rows, key].map(|at| at as u32);
        self.dropout
            .map_or(1.0, |mask| if mask.keeps(sample, row, column) { mask.scale } else { 0.0 })
    }

    /// Every query, in the order of their rows.
    fn each_query(self) -> impl Iterator<Item = Query> {
        let Self { batch, queries, keys, heads, kv_heads, causal, .. } = self;
        (0..batch * queries * heads).map(move |row| {
            let (sample, position, head) =
                (row / heads / queries, row / heads % queries, row % heads);
            let visible = if causal { position + 1 + keys - queries } else { keys };
            let kv_head = head / (heads / kv_heads);
            let seen = (0..visible).map(|key| (sample * keys + key) * kv_heads + kv_head).collect();
            Query { row, statistic: (sample * heads + head) * queries + position, seen }
        })
    }

    /// The output and the log-sum-exp.
    fn reference(self, [query, key, value]: [&Operand; 3]) -> [Vec<Real>; 2] {
        let as_factor = rounding(&[query, key, value]);
        let mut output = Vec::new();
        let mut log_sum_exp = vec![Real::ZERO; self.batch * self.heads * self.queries];
        for Query { row, statistic, seen } in self.each_query() {
            let scores: Vec<_> =
                seen.iter().map(|&at| dot(query.row(row), key.row(at)) * self.scale).collect();
            let shift = largest(&scores);
            let weights: Vec<_> = scores.iter().map(|&score| (score - shift).exp()).collect();
            let total = sum(weights.iter().copied());
            let terms: Vec<_> = weights
                .iter()
                .zip(0..)
                .map(|(&weight, key)| as_factor(weight / total * self.factor(statistic, key)))
                .zip(seen)
                .collect();
            output.extend(mixture(&terms, value));
            log_sum_exp[statistic] = shift + total.ln();
        }
        [output, log_sum_exp]
    }

    /// The gradients of the queries, the keys and the values.
    fn reference_gradients(self, operands: &[Operand; 6]) -> [Vec<Real>; 3] {
        let [query, key, value, output, log_sum_exp, doutput] = operands;
        let as_factor = rounding(&[query, key, value, doutput]);
        let mut dquery = Vec::new();
        // For each key, a factor for each query that sees it.
        let mut key_terms = vec![Vec::new(); self.batch * self.keys * self.kv_heads];
        let mut value_terms = key_terms.clone();
        for Query { row, statistic, seen } in self.each_query() {
            let mean = dot(output.row(row), doutput.row(row));
            let mut query_terms = Vec::new();
            for (position, at) in seen.into_iter().enumerate() {
                let factor = self.factor(statistic, position);
                let score = dot(query.row(row), key.row(at)) * self.scale;
                let weight = (score - log_sum_exp.values[statistic]).exp();
                let dscore =
                    weight * (dot(doutput.row(row), value.row(at)) * factor - mean) * self.scale;
                query_terms.push((as_factor(dscore), at));
                key_terms[at].push((as_factor(dscore), row));
                value_terms[at].push((as_factor(weight * factor), row));
            }
            dquery.extend(mixture(&query_terms, key));
        }
        let dkey = key_terms.iter().flat_map(|terms| mixture(terms, query)).collect();
        let dvalue = value_terms.iter().flat_map(|terms| mixture(terms, doutput)).collect();
        [dquery, dkey, dvalue]
    }

    fn arguments<'a>(self, views: &[View<'a, AnyBuffer>]) -> Attention<'a, AnyBuffer> {
        let [query, key, value, output, log_sum_exp] = std::array::from_fn(|index| views[index]);
        let Self { scale, causal, dropout, .. } = self;
        Attention { query, key, value, output, log_sum_exp, scale, causal, dropout }
    }
}

/// What may happen to a weight, or to a score's gradient, before it multiplies one of `operands`.
fn rounding(operands: &[&Operand]) -> fn(Real) -> Real {
    let all_bf16 = operands.iter().all(|operand| operand.layout.dtype == DType::BF16);
    if all_bf16 { Real::maybe_bf16 } else { std::convert::identity }
}

/// The sum of some of `rows`, each times a factor.
fn mixture(terms: &[(Real, usize)], rows: &Operand) -> impl Iterator<Item = Real> {
    let width = rows.layout.shape[3];
    (0..width).map(move |column| {
        sum(terms.iter().map(|&(factor, row)| factor * rows.values[row * width + column]))
    })
}

pub(super) fn check(suite: &Suite) -> Outcome {
    suite.shapes(80, [2, 20, 3, 2], &|case, [batch, queries, group, kv_heads]| {
        let causal = case.one_in(2);
        let keys = if causal { queries + case.pick(&[0, 0, 1, 5, 17]) } else { case.size(40) };
        let sizes = [batch, queries, keys, group * kv_heads, kv_heads, case.size(20)];
        let problem = Problem::new(sizes, causal);
        let scale = case.pick(&[problem.scale, 1.0, 0.07]);
        both(case, Problem { scale, ..problem }, &case.uniform(-2.0, 2.0))
    })?;
    // Each is batch, queries, keys, heads, kv_heads and width.
    for (sizes, causal) in [
        ([1, 0, 0, 2, 1, 4], true),
        ([2, 129, 129, 2, 2, 2], true),
        ([1, 300, 300, 2, 1, 6], true),
        ([2, 70, 257, 3, 1, 6], false),
        ([1, 130, 100, 1, 1, 64], false),
        ([1, 128, 128, 2, 1, 64], true),
        ([1, 51, 150, 2, 2, 80], true),
        ([1, 100, 131, 1, 1, 128], true),
        ([2, 1, 300, 6, 2, 64], true),
        ([1, 5, 100, 1, 1, 256], true),
    ] {
        suite.fixed(&|case| both(case, Problem::new(sizes, causal), &case.uniform(-2.0, 2.0)))?;
    }
    for sizes in [[LONG, 1, 2, 1, 1, 1], [1, LONG, 2, 1, 1, 1], [1, 2, LONG, 1, 1, 1]] {
        suite.plain(&|case| both(case, Problem::new(sizes, false), &case.uniform(-2.0, 2.0)))?;
    }
    for (sizes, causal) in [([2, 70, 90, 6, 2, 8], true), ([3, 700, 5, 4, 2, 32], false)] {
        suite.plain(&|case| {
            let dropout = Some(super::dropout::any_mask(case));
            both(case, Problem { dropout, ..Problem::new(sizes, causal) }, &case.uniform(-2.0, 2.0))
        })?;
    }
    // Scores in the hundreds, of which a hidden one is often the largest.
    for causal in [false, true] {
        let problem = Problem::new([1, 70, 100, 2, 1, 6], causal);
        suite.fixed(&|case| both(case, problem, &case.uniform(-14.0, 14.0)))?;
    }
    // A NaN spoils its own head, and no other.
    let one_nan = |index| if index == 0 { f64::NAN } else { (index % 7) as f64 / 4.0 };
    suite.fixed(&|case| both(case, Problem::new([2, 9, 19, 2, 2, 6], false), &one_nan))?;
    // Chance seldom makes every operand bf16, which is how a model has them.
    for (sizes, causal, drops) in [
        ([2, 37, 37, 6, 2, 16], true, false),
        ([2, 270, 275, 2, 1, 3], true, true),
        ([1, 1, 1100, 4, 2, 8], true, false),
        ([2, 9, 21, 3, 3, 5], false, true),
    ] {
        suite.fixed(&|case| {
            let (dropout, dtype) =
                (drops.then(|| super::dropout::any_mask(case)), Some(DType::BF16));
            let problem = Problem { dropout, dtype, ..Problem::new(sizes, causal) };
            both(case, problem, &case.uniform(-2.0, 2.0))
        })?;
    }
    Ok(())
}

/// Checks both directions, on queries and keys from `source`.
fn both(case: &Case, problem: Problem, source: &dyn Fn(usize) -> f64) -> Outcome {
    let Problem { batch, queries, keys, heads, kv_heads, width, scale, causal, dropout, dtype } =
        problem;
    let dense = |shape: [usize; 4]| {
        let layout = case.dense(&shape);
        Layout { dtype: dtype.unwrap_or(layout.dtype), ..layout }
    };
    let like_query = || dense([batch, queries, heads, width]);
    let like_key = || dense([batch, keys, kv_heads, width]);
    let statistics = || case.dense(&[batch, heads, queries]).of(DType::F32);
    let query = like_query().holding("query", source);
    let key = like_key().holding("key", source);
    let value = like_key().holding("value", case.uniform(-2.0, 2.0));

    let [output, log_sum_exp] = problem.reference([&query, &key, &value]);
    let saved_output = like_query().holding("output", |index| output[index].value);
    let saved_log = statistics().holding("log_sum_exp", |index| log_sum_exp[index].value);
    let output = like_query().output("output", output);
    let forward = [query, key, value, output, statistics().output("log_sum_exp", log_sum_exp)];
    let settings = format!("(scale: {scale}, causal: {causal}, dropout: {dropout:?})");
    case.verify_list(&format!("attention{settings}"), &forward, &|kernels, views| {
        kernels.attention(problem.arguments(views))
    })?;

    let [query, key, value, ..] = forward;
    let doutput = like_query().holding("doutput", case.uniform(-2.0, 2.0));
    let inputs = [query, key, value, saved_output, saved_log, doutput];
    let [dquery, dkey, dvalue] = problem.reference_gradients(&inputs);
    let mut backward = Vec::from(inputs);
    backward.push(like_query().output("dquery", dquery));
    backward.extend([like_key().output("dkey", dkey), like_key().output("dvalue", dvalue)]);
    case.verify_list(&format!("attention_backward{settings}"), &backward, &|kernels, views| {
        let [output, query, key, value] = std::array::from_fn(|index| views[5 + index]);
        let gradients = AttentionGradients { output, query, key, value };
        kernels.attention_backward(problem.arguments(views), gradients)
    })
}
