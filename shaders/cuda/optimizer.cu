// The optimizers' updates, of many tensors at once. The host works out all that depends on the step.

struct Adam {
    float gradient_scale, l2, one_minus_beta1, beta2, one_minus_beta2, decay, step_size, root_correction, eps;
};

// The arrays are the value, the gradient, the mean and the mean square.
template <int N> INLINE void adam_at(i64 i, const Entry& of, const Adam& step) {
    Pack<N> value = load_pack<N>(of.arrays[0], i), gradient = load_pack<N>(of.arrays[1], i);
    Pack<N> mean = load_pack<N>(of.arrays[2], i), mean_square = load_pack<N>(of.arrays[3], i);
    EACH_LANE(lane) {
        float g = gradient[lane] * step.gradient_scale + value[lane] * step.l2;
        mean[lane] += (g - mean[lane]) * step.one_minus_beta1;
        mean_square[lane] = mean_square[lane] * step.beta2 + g * step.one_minus_beta2 * g;
        float denominator = sqrtf(mean_square[lane]) * step.root_correction + step.eps;
        value[lane] = value[lane] * step.decay - step.step_size * (mean[lane] / denominator);
    }
    store_pack(of.arrays[0], i, value);
    store_pack(of.arrays[2], i, mean);
    store_pack(of.arrays[3], i, mean_square);
}

extern "C" __global__ void adam(List list, Adam step) {
    Chunk chunk = own_chunk(list);
    EACH_IN_CHUNK(chunk, adam_at, chunk.of, step);
}

struct Sgd {
    float gradient_scale, l2, momentum, rate;
};

// The arrays are the value, the gradient and, if there is one, the velocity.
template <int N> INLINE void sgd_at(i64 i, const Entry& of, const Sgd& step, bool nesterov) {
    Pack<N> value = load_pack<N>(of.arrays[0], i), direction = load_pack<N>(of.arrays[1], i);
    EACH_LANE(lane) direction[lane] = direction[lane] * step.gradient_scale + value[lane] * step.l2;
    if (of.arrays[2].data) {
        Pack<N> velocity = load_pack<N>(of.arrays[2], i);
        EACH_LANE(lane) {
            velocity[lane] = velocity[lane] * step.momentum + direction[lane];
            direction[lane] = nesterov ? direction[lane] + velocity[lane] * step.momentum : velocity[lane];
        }
        store_pack(of.arrays[2], i, velocity);
    }
    EACH_LANE(lane) value[lane] -= step.rate * direction[lane];
    store_pack(of.arrays[0], i, value);
}

extern "C" __global__ void sgd(List list, Sgd step, bool nesterov) {
    Chunk chunk = own_chunk(list);
    EACH_IN_CHUNK(chunk, sgd_at, chunk.of, step, nesterov);
}
