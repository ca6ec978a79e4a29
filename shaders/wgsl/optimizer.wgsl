// The optimizers' updates. The host works out every factor that depends on the step, since `pow`
// is too coarse for Adam's corrections.

//@kernel adam
@compute @workgroup_size(THREADS)
fn main(place: Place) {
    let i = thread_index(place);
    if i >= p.count {
        return;
    }
    let value = value_get(i);
    let g = gradient_get(i) * p.gradient_scale + value * p.l2;
    let mean = mean_get(i) + (g - mean_get(i)) * p.one_minus_beta1;
    let mean_square = mean_square_get(i) * p.beta2 + g * p.one_minus_beta2 * g;
    mean_set(i, mean);
    mean_square_set(i, mean_square);
    let denominator = sqrt(mean_square) * p.root_correction + p.eps;
    value_set(i, value * p.decay - p.step_size * (mean / denominator));
}

//@kernel sgd
@compute @workgroup_size(THREADS)
fn main(place: Place) {
    let i = thread_index(place);
    if i >= p.count {
        return;
    }
    let value = value_get(i);
    var direction = gradient_get(i) * p.gradient_scale + value * p.l2;
    if HAS_VELOCITY {
        let velocity = velocity_get(i) * p.momentum + direction;
        velocity_set(i, velocity);
        direction = select(velocity, direction + velocity * p.momentum, p.nesterov != 0u);
    }
    value_set(i, value - p.rate * direction);
}
