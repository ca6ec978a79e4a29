// Fills and copies. The operands' accessors convert between types.
//@use strided

//@kernel fill
fn element(at: vec4<u32>) {
    out_set(dot(at, p.out_strides), V(p.value));
}

//@kernel copy
fn element(at: vec4<u32>) {
    out_set(dot(at, p.out_strides), x_get(dot(at, p.x_strides)));
}
