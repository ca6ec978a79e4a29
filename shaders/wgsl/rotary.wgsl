// Rotary position embedding. The two halves of each head are operands of their own.
//@use strided

//@kernel rotary
fn element(at: vec4<u32>) {
    let cosine = cosines_get(dot(at, p.cosines_strides));
    let sine = sines_get(dot(at, p.sines_strides)) * p.direction;
    let low = low_get(dot(at, p.low_strides));
    let high = high_get(dot(at, p.high_strides));
    new_low_set(dot(at, p.new_low_strides), low * cosine - high * sine);
    new_high_set(dot(at, p.new_high_strides), high * cosine + low * sine);
}
