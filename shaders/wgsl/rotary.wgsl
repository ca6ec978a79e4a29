// Rotary position embedding. Each thread turns one vector of pairs.

//@kernel rotary
@compute @workgroup_size(THREADS)
fn main(place: Place) {
    let index = thread_index(place);
    if index >= p.count {
        return;
    }
    let pair = index % p.half_width;
    let head = index / p.half_width;
    let token = head / p.heads;
    let position = token % p.positions;
    let at = dot(vec3(token / p.positions, position, head % p.heads), p.x_strides.xyz) + pair;
    let cosine = turns_get(2u * position * p.half_width + pair);
    let sine = turns_get((2u * position + 1u) * p.half_width + pair) * p.direction;
    let low = x_get(at);
    let high = x_get(at + p.half_width);
    out_set(at, low * cosine - high * sine);
    out_set(at + p.half_width, high * cosine + low * sine);
}
