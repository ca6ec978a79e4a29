//! Runs the schedules on a transport that buffers nothing, which is the worst for deadlock.

use std::collections::{HashSet, VecDeque};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::{
    Pass, Transfers, Turn, joins_receive, micro_batches_in_flight, pipeline_schedule, turns,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Message {
    from: usize,
    to: usize,
    pass: Pass,
    /// An objective may call its models several times in a pass.
    call: usize,
}

/// A stage starts some sends and receives, and then waits for some.
#[derive(Debug)]
struct Wait {
    starts: Vec<Message>,
    needs: Vec<Message>,
}

/// The messages that each hop carries in a forward and in a backward pass.
type Calls = [usize; 2];

/// What `stage` asks of its transport, by the rules of `Links`.
fn waits(stage: usize, stages: usize, turns: &[Turn], mode: Transfers, calls: Calls) -> Vec<Wait> {
    let (previous, next) = (stage.checked_sub(1), Some(stage + 1).filter(|&next| next < stages));
    let (mut waits, mut unfinished) = (Vec::new(), Vec::<Message>::new());
    let complete = |messages: Vec<Message>| Wait { starts: messages.clone(), needs: messages };
    for turn @ &Turn { pass, .. } in turns {
        let (source, target) = if pass.is_forward() { (previous, next) } else { (next, previous) };
        for call in 0..calls[usize::from(!pass.is_forward())] {
            if let Some(from) = source {
                let joins = |sent: &mut Message| {
                    mode == Transfers::InOrder
                        && sent.to == from
                        && joins_receive(sent.pass, sent.call == 0)
                };
                let mut together = Vec::from_iter(unfinished.extract_if(.., joins));
                together.push(Message { from, to: stage, pass, call });
                waits.push(complete(together));
            }
            if let Some(to) = target {
                let message = Message { from: stage, to, pass, call };
                unfinished.push(message);
                if mode == Transfers::Independent {
                    waits.push(Wait { starts: vec![message], needs: Vec::new() });
                }
            }
        }
        let due = unfinished.extract_if(.., |sent| turn.completes(sent.pass));
        waits.push(complete(due.collect()));
    }
    waits.push(complete(unfinished));
    waits
}

/// Whether every stage comes to its end, if a message moves only once both its ends have started it.
fn all_finish(programs: Vec<Vec<Wait>>) -> bool {
    let mut programs = Vec::from_iter(programs.into_iter().map(VecDeque::from));
    let mut started = HashSet::new();
    loop {
        let mut has_moved = false;
        for (stage, program) in programs.iter_mut().enumerate() {
            while let Some(Wait { starts, needs }) = program.front() {
                for &message in starts {
                    has_moved |= started.insert((stage, message));
                }
                let has_arrived = |&message: &Message| {
                    [message.from, message.to].iter().all(|&end| started.contains(&(end, message)))
                };
                if !needs.iter().all(has_arrived) {
                    break;
                }
                program.pop_front();
                has_moved = true;
            }
        }
        if !has_moved {
            return programs.iter().all(VecDeque::is_empty);
        }
    }
}

fn finishes(
    stages: usize,
    mode: Transfers,
    calls: Calls,
    turns_of: impl Fn(usize) -> Vec<Turn>,
) -> bool {
    all_finish((0..stages).map(|at| waits(at, stages, &turns_of(at), mode, calls)).collect())
}

proptest! {
    #![proptest_config(Config {
        cases: 400,
        rng_seed: RngSeed::Fixed(20),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn no_schedule_deadlocks(
        stages in 1..9usize, micro_batches in 0..20usize, extra in 0..4usize,
        calls in 1..4usize, without_gradients in 0..4usize,
    ) {
        let calls = [calls, calls.saturating_sub(without_gradients)];
        let forwards = Vec::from_iter((0..micro_batches).map(Pass::Forward));
        for (mode, extra) in [(Transfers::Independent, extra), (Transfers::InOrder, 0)] {
            let training =
                |stage| turns(&pipeline_schedule(stage, stages, micro_batches, extra), mode, extra);
            prop_assert!(finishes(stages, mode, calls, training), "training, {mode:?}");
            let evaluation = |_| turns(&forwards, mode, extra);
            prop_assert!(finishes(stages, mode, calls, evaluation), "evaluation, {mode:?}");
        }
    }

    #[test]
    fn each_micro_batch_goes_forward_and_then_backward_in_order(
        stages in 1..9usize, micro_batches in 0..20usize, extra in 0..4usize,
    ) {
        for stage in 0..stages {
            let (mut forwards, mut backwards, mut most_held) = (0, 0, 0);
            for pass in pipeline_schedule(stage, stages, micro_batches, extra) {
                if pass == Pass::Forward(forwards) {
                    forwards += 1;
                } else {
                    prop_assert!(pass == Pass::Backward(backwards) && backwards < forwards);
                    backwards += 1;
                }
                most_held = most_held.max(forwards - backwards);
            }
            let limit = micro_batches_in_flight(stage, stages, extra).min(micro_batches);
            prop_assert_eq!([forwards, backwards, most_held], [micro_batches, micro_batches, limit]);
        }
    }
}

#[test]
fn one_queue_deadlocks_on_sends_that_wait_alone() {
    let alone = |stage| {
        let passes = pipeline_schedule(stage, 2, 4, 0);
        passes.into_iter().map(|pass| Turn { pass, completed: [Some(pass), None] }).collect()
    };
    assert!(!finishes(2, Transfers::InOrder, [1, 1], alone));
}
