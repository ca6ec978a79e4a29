// A team is the threads that share a row. Here it is a workgroup, and needs no optional feature.

alias Member = Place;
const TEAM = THREADS;

var<workgroup> team_sums: array<f32, TEAM>;
var<workgroup> team_keys: array<u32, TEAM>;

fn team_index(member: Member) -> u32 {
    return group_index(member.group);
}

fn team_lane(member: Member) -> u32 {
    return member.lane;
}

fn team_sum(member: Member, local: f32) -> f32 {
    workgroupBarrier();
    team_sums[member.lane] = local;
    for (var reach = TEAM / 4u; reach > 0u; reach /= 4u) {
        workgroupBarrier();
        if member.lane < reach {
            let at = member.lane + vec4(0u, 1u, 2u, 3u) * reach;
            team_sums[at.x] = (team_sums[at.x] + team_sums[at.y]) + (team_sums[at.z] + team_sums[at.w]);
        }
    }
    workgroupBarrier();
    return team_sums[0];
}

fn team_max(member: Member, local: u32) -> u32 {
    workgroupBarrier();
    team_keys[member.lane] = local;
    for (var reach = TEAM / 4u; reach > 0u; reach /= 4u) {
        workgroupBarrier();
        if member.lane < reach {
            let at = member.lane + vec4(0u, 1u, 2u, 3u) * reach;
            let first = max(team_keys[at.x], team_keys[at.y]);
            team_keys[at.x] = max(first, max(team_keys[at.z], team_keys[at.w]));
        }
    }
    workgroupBarrier();
    return team_keys[0];
}
