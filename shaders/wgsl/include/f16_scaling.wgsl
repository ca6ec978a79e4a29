// f16 has more digits than bf16, but little range. So each line of a factor is multiplied by the power
// of two that brings its largest value just under 2^15. Values down to 2^-28 of that one are then
// exact, and the sums are scaled back in f32.

// Exponents are biased as in an f32. This is that of a line's largest value after scaling.
const SCALED_EXPONENT = 127u + 14u;
// A smaller line is scaled as if it had this one, so that every scale is a normal f32.
const LEAST_EXPONENT = 15u;

// An infinity or a NaN stays one under any scale, and must not make its neighbours vanish.
fn finite_exponents(values: vec4<f32>) -> vec4<u32> {
    let exponents = (bitcast<vec4<u32>>(values) >> vec4(23u)) & vec4(255u);
    return select(exponents, vec4(0u), exponents == vec4(255u));
}

// The factors that scale lines whose largest values have these `exponents`.
fn scales_of(exponents: vec4<u32>) -> vec4<f32> {
    return bitcast<vec4<f32>>((SCALED_EXPONENT + 127u - exponents) << vec4(23u));
}

// What a scaled 1 stands for in such lines.
fn units_of(exponents: vec4<u32>) -> vec4<f32> {
    return bitcast<vec4<f32>>((exponents + 127u - SCALED_EXPONENT) << vec4(23u));
}
