//! The gated delta rule and its gradients in f64, one token at a time.

use std::ops::Range;

use crate::accel::DeltaHeads;

/// The packed queries, keys and values, the log decays and beta; or the gradients of those.
pub(super) type Inputs = [Vec<f64>; 3];

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn scaled(x: &[f64], factor: f64) -> Vec<f64> {
    x.iter().map(|x| x * factor).collect()
}

fn add_scaled(totals: &mut [f64], x: &[f64], factor: f64) {
    totals.iter_mut().zip(x).for_each(|(total, x)| *total += x * factor);
}

/// `stateᵀ·key`
fn read(state: &[f64], key: &[f64]) -> Vec<f64> {
    let mut sums = vec![0.0; state.len() / key.len()];
    let rows = state.chunks(sums.len()).zip(key);
    rows.for_each(|(row, &factor)| add_scaled(&mut sums, row, factor));
    sums
}

/// `state·value`
fn read_transposed(state: &[f64], value: &[f64]) -> Vec<f64> {
    state.chunks(value.len()).map(|row| dot(row, value)).collect()
}

/// `state += key·valueᵀ`
fn write(state: &mut [f64], key: &[f64], value: &[f64]) {
    state
        .chunks_mut(value.len())
        .zip(key)
        .for_each(|(row, &factor)| add_scaled(row, value, factor));
}

fn norm(x: &[f64]) -> f64 {
    (dot(x, x) + 1e-6).sqrt()
}

/// Adds the gradient of `x` to `dx`, from `dunit`, which is that of `x / norm(x)`.
fn norm_backward(x: &[f64], dunit: &[f64], dx: &mut [f64]) {
    add_scaled(dx, dunit, 1.0 / norm(x));
    add_scaled(dx, x, -dot(x, dunit) / norm(x).powi(3));
}

/// What one token did to one value head.
pub(super) struct Step {
    /// Its place in the gates.
    gate: usize,
    /// The places of its query, key and value in the packed input.
    channels: [Range<usize>; 3],
    query: Vec<f64>,
    key: Vec<f64>,
    /// The state after the decay, and before the update.
    decayed: Vec<f64>,
    error: Vec<f64>,
    pub state: Vec<f64>,
}

impl Step {
    /// `at` is the token and the value head.
    pub fn new(heads: DeltaHeads, inputs: &Inputs, at: [usize; 2], before: &[f64]) -> Self {
        let DeltaHeads { key_heads, value_heads, key_width, value_width } = heads;
        let ([packed, log_decay, beta], [token, head]) = (inputs, at);
        let (gate, key_head) = (token * value_heads + head, head / (value_heads / key_heads));
        let channels = [
            (key_head * key_width, key_width),
            ((key_heads + key_head) * key_width, key_width),
            (2 * key_heads * key_width + head * value_width, value_width),
        ]
        .map(|(first, width)| (token * heads.packed_width() + first, width))
        .map(|(first, width)| first..first + width);
        let [query, key, value] = channels.clone().map(|channels| &packed[channels]);
        let query = scaled(query, 1.0 / norm(query) / (key_width as f64).sqrt());
        let key = scaled(key, 1.0 / norm(key));

        let decayed = scaled(before, log_decay[gate].exp());
        let (mut error, mut state) = (value.to_vec(), decayed.clone());
        add_scaled(&mut error, &read(&decayed, &key), -1.0);
        write(&mut state, &key, &scaled(&error, beta[gate]));
        Self { gate, channels, query, key, decayed, error, state }
    }

    pub fn output(&self) -> Vec<f64> {
        read(&self.state, &self.query)
    }

    /// Adds to `gradients`, and turns `dstate` into the gradient of the state before the token.
    pub fn backward(
        &self,
        inputs: &Inputs,
        dy: &[f64],
        dstate: &mut Vec<f64>,
        gradients: &mut Inputs,
    ) {
        let ([packed, log_decay, beta], [dpacked, dlog_decay, dbeta]) = (inputs, gradients);
        let (gate, width, [query, key, value]) =
            (self.gate, self.error.len(), self.channels.clone());
        let dy = &dy[gate * width..][..width];
        let dquery = scaled(&read_transposed(&self.state, dy), 1.0 / (query.len() as f64).sqrt());
        write(dstate, &self.query, dy);

        let dupdate = read(dstate, &self.key);
        let derror = scaled(&dupdate, beta[gate]);
        let mut dkey = scaled(&read_transposed(dstate, &self.error), beta[gate]);
        add_scaled(&mut dkey, &read_transposed(&self.decayed, &derror), -1.0);
        write(dstate, &self.key, &scaled(&derror, -1.0));

        dbeta[gate] = dot(&dupdate, &self.error);
        dlog_decay[gate] = dot(dstate, &self.decayed);
        dpacked[value].copy_from_slice(&derror);
        norm_backward(&packed[query.clone()], &dquery, &mut dpacked[query]);
        norm_backward(&packed[key.clone()], &dkey, &mut dpacked[key]);
        *dstate = scaled(dstate, log_decay[gate].exp());
    }
}
