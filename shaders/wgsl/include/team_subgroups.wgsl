// A team is the threads that share a row. Here it is a workgroup, whose subgroups reduce first.

struct Member {
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(local_invocation_index) lane: u32,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(num_subgroups) subgroups: u32,
    @builtin(subgroup_invocation_id) subgroup_lane: u32,
}

const TEAM = THREADS;

// A subgroup has at least 4 threads.
var<workgroup> team_sums: array<f32, TEAM / 4u>;
var<workgroup> team_keys: array<u32, TEAM / 4u>;

fn team_index(member: Member) -> u32 {
    return group_index(member.group);
}

fn team_lane(member: Member) -> u32 {
    return member.lane;
}

fn team_sum(member: Member, local: f32) -> f32 {
    let part = subgroupAdd(local);
    workgroupBarrier();
    if member.subgroup_lane == 0u {
        team_sums[member.subgroup] = part;
    }
    workgroupBarrier();
    var total = 0.0;
    for (var subgroup = 0u; subgroup < member.subgroups; subgroup++) {
        total += team_sums[subgroup];
    }
    return total;
}

fn team_max(member: Member, local: u32) -> u32 {
    let part = subgroupMax(local);
    workgroupBarrier();
    if member.subgroup_lane == 0u {
        team_keys[member.subgroup] = part;
    }
    workgroupBarrier();
    var largest = 0u;
    for (var subgroup = 0u; subgroup < member.subgroups; subgroup++) {
        largest = max(largest, team_keys[subgroup]);
    }
    return largest;
}
