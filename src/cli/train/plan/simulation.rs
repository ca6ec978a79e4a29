//! Plays a pipeline's schedule on a virtual clock.

use crate::parallel::{Pass, micro_batches_in_flight, pipeline_schedule};

/// The seconds of one stage. Each pair is for forward and for backward.
#[derive(Clone, Copy, Default)]
pub(super) struct StageSeconds {
    /// For one micro-batch.
    pub passes: [f64; 2],
    /// For how long a pass's result occupies its link.
    pub sending: [f64; 2],
    pub latency: [f64; 2],
}

/// When each stage has ended its last pass.
pub(super) fn finish_times(
    stages: &[StageSeconds],
    micro_batches: usize,
    extra: usize,
) -> Vec<f64> {
    // A full pipeline repeats itself, so a long step is extended from two shorter ones.
    let cycle = micro_batches_in_flight(0, stages.len(), extra);
    let (short, long) = (2 * cycle + 8, 3 * cycle + 8);
    if micro_batches <= short + long {
        return play(stages, micro_batches, extra);
    }
    let more = (micro_batches - long) as f64 / cycle as f64;
    let times = play(stages, short, extra).into_iter().zip(play(stages, long, extra));
    times.map(|(short, long)| long + more * (long - short)).collect()
}

fn play(stages: &[StageSeconds], micro_batches: usize, extra: usize) -> Vec<f64> {
    let count = stages.len();
    let schedule = |stage| pipeline_schedule(stage, count, micro_batches, extra);
    let mut schedules = Vec::from_iter((0..count).map(|at| schedule(at).into_iter().peekable()));
    // By stage and direction: when each result reaches the neighbour, and when the link is free.
    let mut arrivals = vec![[Vec::<f64>::new(), Vec::new()]; count];
    let mut link_free = vec![[0.0f64; 2]; count];
    let mut clocks = vec![0.0f64; count];
    let mut has_moved = true;
    while std::mem::take(&mut has_moved) {
        for (stage, seconds) in stages.iter().enumerate() {
            while let Some(&pass) = schedules[stage].peek() {
                let (direction, index, source) = match pass {
                    Pass::Forward(index) => (0, index, stage.checked_sub(1)),
                    Pass::Backward(index) => (1, index, Some(stage + 1).filter(|&at| at < count)),
                };
                let input = source.map_or(Some(&0.0), |at| arrivals[at][direction].get(index));
                let Some(&input_arrives) = input else { break };
                clocks[stage] = clocks[stage].max(input_arrives) + seconds.passes[direction];
                let free = &mut link_free[stage][direction];
                *free = free.max(clocks[stage]) + seconds.sending[direction];
                arrivals[stage][direction].push(*free + seconds.latency[direction]);
                schedules[stage].next();
                has_moved = true;
            }
        }
    }
    clocks
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stage(sending: f64, latency: f64) -> StageSeconds {
        StageSeconds { passes: [1.0, 2.0], sending: [sending; 2], latency: [latency; 2] }
    }

    #[test]
    fn even_stages_take_one_more_cycle_for_each_added_stage() {
        for (stages, micro_batches) in [(1, 3), (2, 1), (4, 2), (3, 8), (5, 100_000)] {
            let seconds = finish_times(&vec![stage(0.0, 0.0); stages], micro_batches, 0)[0];
            let cycles = (micro_batches + stages - 1) as f64;
            assert!((seconds - 3.0 * cycles).abs() < 1e-6, "{stages} stages: {seconds}");
        }
    }

    #[test]
    fn extra_micro_batches_hide_a_slow_link_unless_it_is_the_bottleneck() {
        let cycle = |sending, latency, extra| {
            finish_times(&[stage(sending, latency); 2], 10_000, extra)[0] / 10_000.0
        };
        for (seconds, right) in
            [(cycle(0.5, 0.5, 0), 4.0), (cycle(0.5, 0.5, 1), 3.0), (cycle(5.0, 0.0, 8), 5.0)]
        {
            assert!((seconds - right).abs() < 0.01, "{seconds}, not {right}");
        }
    }
}
