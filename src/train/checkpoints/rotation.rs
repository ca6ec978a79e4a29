//! Which checkpoints go once a new one is complete.

use super::best::BestCheckpoint;

pub(super) struct Rotation {
    /// How many stay of those that were asked for. `None` for all.
    pub keep: Option<usize>,
    pub rolling: Vec<u64>,
    pub best: Option<BestCheckpoint>,
    /// The best until now, if the new checkpoint has beaten it.
    pub beaten: Option<BestCheckpoint>,
    /// The steps after which the weights are in doubt.
    pub sound_steps: Vec<u64>,
}

impl Rotation {
    /// Those of `steps`, which ascend, that are to be removed.
    pub fn outdated(&self, steps: &[u64]) -> Vec<u64> {
        let extra = [self.best, self.beaten].into_iter().flatten().filter(|best| best.is_extra);
        let unasked = Vec::from_iter(extra.map(|best| best.step).chain(self.rolling.clone()));
        let (unasked, mut old): (Vec<u64>, Vec<u64>) =
            steps.iter().partition(|step| unasked.contains(step));
        old.truncate(self.keep.map_or(0, |keep| old.len().saturating_sub(keep)));
        old.extend(unasked);

        let last_good = |&sound: &u64| steps.iter().copied().rfind(|&step| step <= sound);
        let mut spared = vec![steps.last().copied(), self.best.map(|best| best.step)];
        spared.extend(self.sound_steps.iter().map(last_good));
        old.retain(|&step| !spared.contains(&Some(step)));
        old
    }
}
