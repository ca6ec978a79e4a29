//! One-forward-one-backward: the order of a stage's passes, and of the waits for its sends. It is
//! plain data, with no I/O.

/// A stage's work on the micro-batch with this index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Pass {
    Forward(usize),
    Backward(usize),
}

impl Pass {
    fn is_forward(self) -> bool {
        matches!(self, Self::Forward(_))
    }

    /// The pass of the same direction, `count` micro-batches earlier.
    fn earlier_by(self, count: usize) -> Option<Self> {
        match self {
            Self::Forward(index) => index.checked_sub(count).map(Self::Forward),
            Self::Backward(index) => index.checked_sub(count).map(Self::Backward),
        }
    }
}

/// How many micro-batches `stage` takes forward before the first comes back. Each `extra` one for
/// each later stage gives the transfers of one hop a whole forward and backward pass to hide behind.
pub(crate) fn micro_batches_in_flight(stage: usize, stages: usize, extra: usize) -> usize {
    (stages - 1 - stage).saturating_mul(extra.saturating_add(1)).saturating_add(1)
}

/// The passes of `stage` in one step.
pub(crate) fn pipeline_schedule(
    stage: usize,
    stages: usize,
    micro_batches: usize,
    extra: usize,
) -> Vec<Pass> {
    let in_flight = micro_batches_in_flight(stage, stages, extra).min(micro_batches);
    let mut passes = Vec::from_iter((0..in_flight).map(Pass::Forward));
    for index in 0..micro_batches {
        passes.push(Pass::Backward(index));
        if index + in_flight < micro_batches {
            passes.push(Pass::Forward(index + in_flight));
        }
    }
    passes
}

/// How a transport runs a rank's sends and receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Transfers {
    /// Each hop and direction has a queue of its own, so a send starts at once and blocks nothing.
    Independent,
    /// All share one queue, as on NCCL, where a send blocks it until the peer receives. Two stages
    /// that send to each other must therefore each start the send together with their receive.
    InOrder,
}

/// A pass, and the wait that follows it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Turn {
    pub pass: Pass,
    /// The passes whose sends must then have been received.
    completed: [Option<Pass>; 2],
}

impl Turn {
    pub fn completes(&self, pass: Pass) -> bool {
        self.completed.contains(&Some(pass))
    }
}

/// Whether a send that is held for a neighbour starts with the next receive from it. A pass that calls
/// its model several times sends several messages. If both stages then started all theirs at once, each
/// would wait for the other's second receive. So the later gradients wait for the end of the next pass.
pub(super) fn joins_receive(pass: Pass, is_first_of_pass: bool) -> bool {
    pass.is_forward() || is_first_of_pass
}

/// Adds the waits to `passes`. Whatever they leave is waited for after the last turn.
pub(super) fn turns(passes: &[Pass], transfers: Transfers, extra: usize) -> Vec<Turn> {
    let turn = |(index, &pass): (usize, &Pass)| {
        let completed = match transfers {
            // A stage is never further ahead of its neighbour, so this only frees the buffers.
            Transfers::Independent => [pass.earlier_by(extra.saturating_add(2)), None],
            Transfers::InOrder => {
                let turns_round = |next: &Pass| next.is_forward() != pass.is_forward();
                let is_held = passes.get(index + 1).is_some_and(turns_round);
                [passes[..index].last().copied(), (!is_held).then_some(pass)]
            }
        };
        Turn { pass, completed }
    };
    passes.iter().enumerate().map(turn).collect()
}

#[cfg(test)]
mod tests;
