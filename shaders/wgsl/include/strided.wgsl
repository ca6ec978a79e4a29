// Calls the kernel's `element` at each place of `p.shape`, of which the last `RANK` sizes count.

@compute @workgroup_size(THREADS)
fn main(place: Place) {
    var rest = thread_index(place);
    if rest >= p.count {
        return;
    }
    var at = vec4(0u, 0u, 0u, rest);
    if RANK > 1u {
        rest /= p.shape.w;
        at = vec4(0u, 0u, rest, at.w % p.shape.w);
    }
    if RANK > 2u {
        rest /= p.shape.z;
        at = vec4(rest / p.shape.y, rest % p.shape.y, at.z % p.shape.z, at.w);
    }
    element(at);
}
