// The built-in one overflows on Metal, and elsewhere loses its digits near 0.
fn hyperbolic_tangent(x: V) -> V {
    let square = x * x;
    let series = 1.0 + square * (-1.0 / 3.0 + square * (2.0 / 15.0 + square * (-17.0 / 315.0 + square * (62.0 / 2835.0))));
    let small = exp(-2.0 * abs(x));
    let far = 1.0 - 2.0 * small / (1.0 + small);
    return select(select(far, -far, x < V(0.0)), x * series, square < V(0.09));
}
