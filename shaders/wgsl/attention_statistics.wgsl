// What attention's gradients need to know of each query.

//@use attention_place

//@kernel attention_statistics
// A team for each query. Beside its log-sum-exp goes the gradient of its weights, averaged with
// those weights, which is the dot product of its output and that output's gradient.
@compute @workgroup_size(THREADS)
fn main(member: Member) {
    let at = place_of_row(team_index(member));
    if at.x >= p.sizes.x {
        return;
    }
    let start = dot(at, p.out_strides);
    var share = 0.0;
    for (var index = team_lane(member); index < p.width; index += TEAM) {
        share += dot(output_get(start + index), doutput_get(start + index));
    }
    let mean = team_sum(member, share);
    if team_lane(member) == 0u {
        statistics_set(dot(at, p.statistic_strides), log_sum_exp_get(dot(at, p.log_sum_exp_strides)));
        statistics_set(dot(at, p.statistic_strides) + 1u, mean);
    }
}
