//! `attention` and its gradients.

use std::ops::Range;

use crate::DType;
use crate::accel::{
    AnyBuffer, Attention, AttentionGradients, AttentionOptions, DropoutMask, SampleBounds, View,
};
use crate::conformance::harness::{
    Case, LONG, Layout, Operand, Outcome, Real, Suite, dot, largest, sum,
};

pub(super) struct Problem {
    pub batch: usize,
    pub queries: usize,
    pub keys: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub width: usize,
    pub scale: f32,
    pub causal: bool,
    pub dropout: Option<DropoutMask>,
    /// Of every operand but the statistics. Without it, each is chosen by chance.
    pub dtype: Option<DType>,
    /// With these, the kernels that take options are checked.
    pub options: Option<AttentionOptions>,
}

/// One query of one head, and its place in each operand.
struct Query {
    /// Its row of the queries, the output and their gradients.
    row: usize,
    /// Its element of the log-sum-exp.
    statistic: usize,
    /// The rows of the keys and values that it sees, each with dropout's factor on its weight.
    seen: Vec<(usize, f32)>,
}

impl Problem {
    pub fn new([batch, queries, keys, heads, kv_heads, width]: [usize; 6], causal: bool) -> Self {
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
            options: None,
        }
    }

    pub fn samples(&self) -> Option<&SampleBounds> {
        self.options.as_ref()?.samples.as_ref()
    }

    /// The keys that the query at `position` sees, among those of its `sample`.
    fn visible(&self, position: usize, sample: &Range<usize>) -> Range<usize> {
        let end = if self.causal { position + 1 + self.keys - self.queries } else { sample.end };
        let window = self.options.as_ref().and_then(|options| options.window);
        end.saturating_sub(window.unwrap_or(end)).max(sample.start)..end
    }

    /// What dropout multiplies a weight by. The query and the key count from their sample's start.
    fn factor(&self, [sample, head, query, key]: [usize; 4]) -> f32 {
        let Some(mask) = self.dropout else { return 1.0 };
        let padded = if self.samples().is_some() { mask.row_pitch as usize } else { self.queries };
        let kept = mask.keeps(sample as u32, (head * padded + query) as u32, key as u32);
        if kept { mask.scale } else { 0.0 }
    }

    /// Every query, in the order of their rows.
    fn each_query(&self) -> impl Iterator<Item = Query> {
        let Self { batch, queries, keys, heads, kv_heads, .. } = *self;
        let packed = self.samples().map(|samples| Vec::from_iter(samples.ranges()));
        (0..batch * queries * heads).map(move |row| {
            let (entry, position, head) =
                (row / heads / queries, row / heads % queries, row % heads);
            let (sample, tokens) = match &packed {
                Some(samples) => {
                    let sample = samples.partition_point(|tokens| tokens.end <= position);
                    (sample, samples[sample].clone())
                }
                None => (entry, 0..keys),
            };
            let kv_head = head / (heads / kv_heads);
            let seen = self.visible(position, &tokens).map(|key| {
                let weight = [sample, head, position - tokens.start, key - tokens.start];
                ((entry * keys + key) * kv_heads + kv_head, self.factor(weight))
            });
            let statistic = (entry * heads + head) * queries + position;
            Query { row, statistic, seen: seen.collect() }
        })
    }

    /// A score, and its derivative by the dot product.
    fn score(&self, query: &[Real], key: &[Real]) -> [Real; 2] {
        let scaled = dot(query, key) * self.scale;
        let Some(cap) = self.options.as_ref().and_then(|options| options.soft_cap) else {
            return [scaled, self.scale.into()];
        };
        let tanh = (scaled / cap).tanh();
        [tanh * cap, (Real::ONE - tanh * tanh) * self.scale]
    }

    /// The output and the log-sum-exp.
    fn reference(&self, [query, key, value]: [&Operand; 3]) -> [Vec<Real>; 2] {
        let as_factor = rounding(&[query, key, value]);
        let mut output = Vec::new();
        let mut log_sum_exp = vec![Real::ZERO; self.batch * self.heads * self.queries];
        for Query { row, statistic, seen } in self.each_query() {
            let scores: Vec<_> =
                seen.iter().map(|&(at, _)| self.score(query.row(row), key.row(at))[0]).collect();
            let shift = largest(&scores);
            let weights: Vec<_> = scores.iter().map(|&score| (score - shift).exp()).collect();
            let total = sum(weights.iter().copied());
            let terms: Vec<_> = weights
                .iter()
                .zip(seen)
                .map(|(&weight, (at, factor))| (as_factor(weight / total * factor), at))
                .collect();
            output.extend(mixture(&terms, value));
            log_sum_exp[statistic] = shift + total.ln();
        }
        [output, log_sum_exp]
    }

    /// The gradients of the queries, the keys and the values.
    fn reference_gradients(&self, operands: &[Operand; 6]) -> [Vec<Real>; 3] {
        let [query, key, value, output, log_sum_exp, doutput] = operands;
        let as_factor = rounding(&[query, key, value, doutput]);
        let mut dquery = Vec::new();
        // For each key, a factor for each query that sees it.
        let mut key_terms = vec![Vec::new(); self.batch * self.keys * self.kv_heads];
        let mut value_terms = key_terms.clone();
        for Query { row, statistic, seen } in self.each_query() {
            let mean = dot(output.row(row), doutput.row(row));
            let mut query_terms = Vec::new();
            for (at, factor) in seen {
                let [score, slope] = self.score(query.row(row), key.row(at));
                let weight = (score - log_sum_exp.values[statistic]).exp();
                let dscore =
                    weight * (dot(doutput.row(row), value.row(at)) * factor - mean) * slope;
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

    /// The forward kernel's name, and the arguments that are not views.
    fn describe(&self) -> (&'static str, String) {
        let Self { scale, causal, dropout, .. } = self;
        let mut settings = format!("scale: {scale}, causal: {causal}, dropout: {dropout:?}");
        let Some(options) = &self.options else { return ("attention", settings) };
        settings += &format!(", {options:?}");
        if let Some(samples) = self.samples() {
            let lengths: Vec<_> = samples.ranges().map(|sample| sample.len()).take(10).collect();
            settings += &format!(", first lengths: {lengths:?}");
        }
        ("attention_with_options", settings)
    }

    fn arguments<'a>(&self, views: &[View<'a, AnyBuffer>]) -> Attention<'a, AnyBuffer> {
        let [query, key, value, output, log_sum_exp] = std::array::from_fn(|index| views[index]);
        let Self { scale, causal, dropout, .. } = *self;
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
        ([1, 3, 40, 1, 1, 509], false),
        ([1, 18, 37, 2, 1, 512], true),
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
        let problem = || Problem::new([1, 70, 100, 2, 1, 6], causal);
        suite.fixed(&|case| both(case, problem(), &case.uniform(-14.0, 14.0)))?;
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
        ([1, 17, 35, 2, 1, 512], true, false),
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
pub(super) fn both(case: &Case, problem: Problem, source: &dyn Fn(usize) -> f64) -> Outcome {
    let Problem { batch, queries, keys, heads, kv_heads, width, dtype, .. } = problem;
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
    let (kernel, settings) = problem.describe();
    case.verify_list(&format!("{kernel}({settings})"), &forward, &|kernels, views| {
        let operands = problem.arguments(views);
        match problem.options.clone() {
            Some(options) => kernels.attention_with_options(operands, options),
            None => kernels.attention(operands),
        }
    })?;

    let [query, key, value, ..] = forward;
    let doutput = like_query().holding("doutput", case.uniform(-2.0, 2.0));
    let inputs = [query, key, value, saved_output, saved_log, doutput];
    let [dquery, dkey, dvalue] = problem.reference_gradients(&inputs);
    let mut backward = Vec::from(inputs);
    backward.push(like_query().output("dquery", dquery));
    backward.extend([like_key().output("dkey", dkey), like_key().output("dvalue", dvalue)]);
    case.verify_list(&format!("{kernel}_backward({settings})"), &backward, &|kernels, views| {
        let [output, query, key, value] = std::array::from_fn(|index| views[5 + index]);
        let gradients = AttentionGradients { output, query, key, value };
        let operands = problem.arguments(views);
        match problem.options.clone() {
            Some(options) => kernels.attention_with_options_backward(operands, options, gradients),
            None => kernels.attention_backward(operands, gradients),
        }
    })
}
