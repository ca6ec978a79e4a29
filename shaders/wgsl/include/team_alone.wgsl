// A team is the threads that share a row. Here the rows are short, and each has one thread.

alias Member = Place;
const TEAM = 1u;

fn team_index(member: Member) -> u32 {
    return thread_index(member);
}

fn team_lane(member: Member) -> u32 {
    return 0u;
}

fn team_sum(member: Member, local: f32) -> f32 {
    return local;
}

fn team_max(member: Member, local: u32) -> u32 {
    return local;
}
