//! Which checkpoints go once a new one is complete.

use super::best::BestCheckpoint;

pub(super) struct Rotation {
    /// How many stay of those that were asked for. `None` for all.
    pub keep: Option<usize>,
    pub rolling: Vec<u64>,
    pub best: Option<BestCheckpoint>,
    /// The best until now, if the new checkpoint has beaten it.
    pub beaten: Option<BestCheckpoint>,
    /// Present while later weights are in doubt.
    pub last_sound_step: Option<u64>,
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

        let last_good = steps.iter().rfind(|&&step| Some(step) <= self.last_sound_step);
        let spared = [steps.last().copied(), last_good.copied(), self.best.map(|best| best.step)];
        old.retain(|&step| !spared.contains(&Some(step)));
        old
    }
}
