// Joins the results of attention to separate parts of the keys.

//@use attention_decay
//@use attention_place

//@kernel attention_merge
// Each thread merges one vector of `p.parts` results. If there are more `p.logs` than parts, the
// last is that of the result so far, which is in `out`.
@compute @workgroup_size(THREADS)
fn main(place: Place) {
    let rows = p.sizes.x * p.sizes.y * p.sizes.z * p.sizes.w;
    let row = thread_index(place) / p.width;
    let index = thread_index(place) % p.width;
    if row >= rows {
        return;
    }
    let at = place_of_row(row);
    let out_index = dot(at, p.out_strides) + index;

    var largest = LOWEST;
    for (var part = 0u; part < p.logs; part++) {
        largest = max(largest, part_logs_get(part * rows + row));
    }
    var total = 0.0;
    var sum = V(0.0);
    for (var part = 0u; part < p.logs; part++) {
        let weight = decay(V(part_logs_get(part * rows + row) - largest));
        total += weight.x;
        if part < p.parts {
            sum += weight * part_outputs_get((part * rows + row) * p.width + index);
        } else {
            sum += weight * out_get(out_index);
        }
    }
    out_set(out_index, sum / total);
    if index == 0u {
        log_sum_exp_set(dot(at, p.statistic_strides), largest + log(total));
    }
}
