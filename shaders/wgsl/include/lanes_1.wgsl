// `V` for operands that are not aligned: one element.

alias V = f32;
alias Bits = u32;
alias Flags = bool;
const LANES = 1u;
const LANE_NUMBERS = 0u;

fn lane_sum(x: V) -> f32 {
    return x;
}

fn lane_max(keys: Bits) -> u32 {
    return keys;
}
