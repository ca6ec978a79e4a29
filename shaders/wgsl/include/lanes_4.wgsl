// `V` for aligned operands: four consecutive elements.

alias V = vec4<f32>;
alias Bits = vec4<u32>;
alias Flags = vec4<bool>;
const LANES = 4u;
const LANE_NUMBERS = vec4(0u, 1u, 2u, 3u);

fn lane_sum(x: V) -> f32 {
    return (x.x + x.y) + (x.z + x.w);
}

fn lane_max(keys: Bits) -> u32 {
    return max(max(keys.x, keys.y), max(keys.z, keys.w));
}
