// What a softmax needs that takes its scores a part at a time.

// Stands for the score of a hidden key, since fast-math may assume that nothing is infinite.
const LOWEST = -3.4e38;

fn decay(exponent: V) -> V {
    return select(exp(exponent), V(0.0), exponent < V(-87.0));
}
