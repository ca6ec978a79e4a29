// Looking up rows of a table, and adding to them. The table may be a window of a larger one.

const NO_ROW = 0xffffu;
const FIRST_OF_ITS_ID = 0x10000u;

//@kernel gather_rows scatter_add_rows
fn is_in_table(id: u32) -> bool {
    return id >= p.first_id && id - p.first_id < p.entries;
}

//@kernel gather_rows
@compute @workgroup_size(THREADS)
fn main(place: Place) {
    let row = thread_index(place) / p.width;
    let column = thread_index(place) % p.width;
    if row >= p.rows {
        return;
    }
    let id = ids_get(row);
    if is_in_table(id) {
        out_set(row * p.pitch + column, table_get((id - p.first_id) * p.pitch + column));
    } else if p.clears != 0u {
        out_set(row * p.pitch + column, V(0.0));
    }
}

//@kernel link_rows
// Chains the rows that have one id, so that one thread can add them in order, with no atomics.
@compute @workgroup_size(THREADS)
fn main(place: Place) {
    let row = thread_index(place);
    if row >= p.rows {
        return;
    }
    let id = ids_get(row);
    var next = NO_ROW;
    var first = FIRST_OF_ITS_ID;
    for (var other = 0u; other < p.rows; other++) {
        if ids_get(other) == id {
            first = select(first, 0u, other < row);
            next = select(next, min(next, other), other > row);
        }
    }
    links_set(row, next | first);
}

//@kernel scatter_add_rows
@compute @workgroup_size(THREADS)
fn main(place: Place) {
    var row = thread_index(place) / p.width;
    let column = thread_index(place) % p.width;
    if row >= p.rows || (links_get(row) & FIRST_OF_ITS_ID) == 0u || !is_in_table(ids_get(row)) {
        return;
    }
    let at = (ids_get(row) - p.first_id) * p.pitch + column;
    var total = table_get(at);
    for (; row != NO_ROW; row = links_get(row) & NO_ROW) {
        total += terms_get(row * p.pitch + column);
    }
    table_set(at, total);
}
