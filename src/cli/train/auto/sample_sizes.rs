//! How long a run's samples are on average, which decides a step's time where the longest decides its memory.

use crate::Result;
use crate::cli::train::data::AnySample;
use crate::data::Dataset;

/// So many are read, evenly spread over the data.
const SAMPLES_READ: usize = 128;

pub(super) struct SampleSizes {
    /// Of a text, or of one side of a pair. `None` for images.
    pub mean_tokens: Option<f64>,
    /// The share of those that are targets.
    pub target_share: f64,
}

impl SampleSizes {
    pub fn of(data: &impl Dataset<Sample = AnySample>) -> Result<Self> {
        let (mut count, mut tokens, mut targets) = (0usize, 0, 0);
        for index in (0..data.len()).step_by(data.len().div_ceil(SAMPLES_READ).max(1)) {
            let texts = match data.sample(index)? {
                AnySample::Text(text) => vec![text],
                AnySample::Pair(pair) => vec![pair.chosen, pair.rejected],
                AnySample::Image(_) => Vec::new(),
            };
            for text in texts {
                count += 1;
                tokens += text.ids().len().saturating_sub(1);
                targets += text.target_count();
            }
        }
        Ok(Self {
            mean_tokens: (tokens > 0).then(|| tokens as f64 / count as f64),
            target_share: targets as f64 / tokens.max(1) as f64,
        })
    }
}
