// Functions of two elements. `OP` picks the function.
//@use strided

const ADD = 0u;
const SUB = 1u;
const MUL = 2u;
const DIV = 3u;
const MAX = 4u;
const MIN = 5u;
const EQUAL = 6u;
const LESS = 7u;

fn combine(a: V, b: V) -> V {
    let unordered = is_nan(a) | is_nan(b);
    let nan = V(from_bits(0x7fc00000u));
    switch OP {
        case ADD: { return a + b; }
        case SUB: { return a - b; }
        case MUL: { return a * b; }
        case DIV: { return a / b; }
        case MAX: { return select(max(a, b), nan, unordered); }
        case MIN: { return select(min(a, b), nan, unordered); }
        case EQUAL: { return select(V(0.0), V(1.0), (a == b) & !unordered); }
        case LESS: { return select(V(0.0), V(1.0), (a < b) & !unordered); }
        default: { return select(a, V(0.0), (b == V(0.0)) & !is_nan(b)); }
    }
}

//@kernel binary
fn element(at: vec4<u32>) {
    let result = combine(a_get(dot(at, p.a_strides)), b_get(dot(at, p.b_strides)));
    out_set(dot(at, p.out_strides), result);
}
