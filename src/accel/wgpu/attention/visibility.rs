//! Which keys each query sees. `attention_tiles.wgsl` works out the same for each of its rows.

use std::ops::Range;

use crate::accel::AttentionOptions;

pub(super) struct Visibility {
    queries: usize,
    keys: usize,
    pub causal: bool,
    /// The most keys that a causal query sees.
    pub window: usize,
    /// The first token of each sample, and then the count of tokens. It is empty with no samples.
    pub sample_starts: Vec<u32>,
    /// The most positions that neighbouring queries see, or that see neighbouring keys, besides
    /// one for each of those neighbours.
    pub band: usize,
}

impl Visibility {
    pub fn new([queries, keys]: [usize; 2], causal: bool, options: &AttentionOptions) -> Self {
        let window = options.window.map_or(keys, |window| window.min(keys));
        let (mut sample_starts, mut longest) = (Vec::new(), queries.max(keys));
        if let Some(samples) = &options.samples {
            sample_starts.push(0);
            sample_starts.extend(samples.ranges().map(|sample| sample.end as u32));
            longest = samples.ranges().map(|sample| sample.len()).max().unwrap_or_default();
        }
        // Without a causal mask, neighbours can reach both back and on by a whole sample.
        let band = if causal { window.min(longest) } else { 2 * longest };
        Self { queries, keys, causal, window, sample_starts, band }
    }

    /// The position of `query` among the keys, which under a causal mask is the last that it sees.
    pub fn position(&self, query: usize) -> usize {
        if self.causal { query + self.keys - self.queries } else { query }
    }

    /// The samples that hold some of `tokens`, which are not empty.
    pub fn samples_of(&self, tokens: &Range<usize>) -> Range<usize> {
        let begun =
            |end: usize| self.sample_starts.partition_point(|&start| (start as usize) < end);
        begun(tokens.start + 1).saturating_sub(1)..begun(tokens.end)
    }

    /// From the start of the first sample that holds some of `tokens` to the end of the last.
    fn whole_samples(&self, tokens: &Range<usize>) -> Range<usize> {
        if self.sample_starts.is_empty() {
            return 0..self.queries.max(self.keys);
        }
        let samples = self.samples_of(tokens);
        self.sample_starts[samples.start] as usize..self.sample_starts[samples.end] as usize
    }

    /// The keys that some of `queries` see.
    pub fn keys_seen_by(&self, queries: &Range<usize>) -> Range<usize> {
        let tokens = self.whole_samples(queries);
        if !self.causal {
            return tokens.start..tokens.end.min(self.keys);
        }
        let first = (self.position(queries.start) + 1).saturating_sub(self.window);
        first.max(tokens.start)..self.position(queries.end)
    }

    /// The queries that see some of `keys`. There may be none.
    pub fn queries_that_see(&self, keys: &Range<usize>) -> Range<usize> {
        let tokens = self.whole_samples(keys);
        if !self.causal {
            return tokens.start..tokens.end.min(self.queries);
        }
        let (end, lead) = (tokens.end.min(keys.end - 1 + self.window), self.position(0));
        keys.start.saturating_sub(lead)..end.saturating_sub(lead)
    }
}
