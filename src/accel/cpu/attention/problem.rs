//! The sizes of an attention, and its division into tasks.

use std::cmp::Reverse;
use std::ops::Range;

use crate::Result;
use crate::accel::cpu::floats::Floats;
use crate::accel::cpu::math::LANES;
use crate::accel::cpu::matmul::{Factor, TILE_ROWS, Tiles, pieces, staged_len};
use crate::accel::cpu::{Cpu, CpuBuffer};
use crate::accel::shapes::{attention_sizes, check_attention_options, dims};
use crate::accel::{Attention, AttentionOptions, DType, DropoutMask};

pub(super) const QUERY_BLOCK: usize = 8 * TILE_ROWS;
/// With this many for each thread, tasks of unequal length still end at about the same time.
const TASKS_FOR_A_THREAD: usize = 4;

/// One sample's tokens, counted over the whole batch.
#[derive(Clone)]
pub(super) struct Sample {
    pub index: usize,
    pub queries: Range<usize>,
    pub keys: Range<usize>,
}

/// Some query heads of one sample, which share a key head.
pub(super) struct Task<'a> {
    pub sample: &'a Sample,
    pub heads: Range<usize>,
}

pub(super) struct Problem<'a> {
    pub tiles: Tiles,
    pub samples: Vec<Sample>,
    /// The queries in each row of the batch.
    pub queries: usize,
    pub heads: usize,
    pub kv_heads: usize,
    /// The query heads in a task: 1, or all that share a key head, which is then packed once.
    pub task_heads: usize,
    pub width: usize,
    pub scale: f32,
    pub causal: bool,
    pub dropout: Option<DropoutMask>,
    pub options: &'a AttentionOptions,
    most_keys: usize,
}

impl<'a> Problem<'a> {
    /// `None` if there is no query. Products round to bf16 only if `may_round`, and the queries,
    /// keys and values are bf16 too.
    pub fn new(
        cpu: &Cpu,
        operands: &Attention<CpuBuffer>,
        options: &'a AttentionOptions,
        may_round: bool,
    ) -> Result<Option<Self>> {
        let &Attention { query, key, value, scale, causal, dropout, .. } = operands;
        let ([batch, queries, heads, width], [_, keys, _, _]) = (dims(query)?, dims(key)?);
        check_attention_options(options, [batch, queries, keys], causal)?;
        let Some([_, kv_heads, group, ..]) = attention_sizes(operands)? else { return Ok(None) };
        let samples: Vec<Sample> = match &options.samples {
            Some(bounds) => (bounds.ranges().enumerate())
                .map(|(index, tokens)| Sample { index, queries: tokens.clone(), keys: tokens })
                .collect(),
            None => (pieces(batch * queries, queries).zip(pieces(batch * keys, keys)).enumerate())
                .map(|(index, (queries, keys))| Sample { index, queries, keys })
                .collect(),
        };
        let has_tasks_to_spare =
            samples.len() * kv_heads >= TASKS_FOR_A_THREAD * cpu.threads.count();
        let is_bf16 = [query, key, value].iter().all(|view| view.dtype == DType::BF16);
        Ok(Some(Self {
            tiles: cpu.tiles_for(is_bf16 && may_round),
            most_keys: samples.iter().map(|sample| sample.keys.len()).max().unwrap_or_default(),
            samples,
            queries,
            heads,
            kv_heads,
            task_heads: if has_tasks_to_spare { group } else { 1 },
            width,
            scale,
            causal,
            dropout,
            options,
        }))
    }

    /// By sample, and then by head.
    pub fn tasks(&self) -> impl Iterator<Item = Task<'_>> {
        let of_sample =
            |sample| pieces(self.heads, self.task_heads).map(move |heads| Task { sample, heads });
        self.samples.iter().flat_map(of_sample)
    }

    /// Each task with its part of the `outputs`, the longest first.
    pub fn schedule<T>(&self, outputs: impl IntoIterator<Item = T>) -> Vec<(Task<'_>, T)> {
        let mut tasks = Vec::from_iter(self.tasks().zip(outputs));
        tasks.sort_by_key(|(task, _)| Reverse(task.sample.keys.len()));
        tasks
    }

    /// The rows and the columns of each task's block of a `[tokens, heads·width]` matrix.
    pub fn task_grid(&self) -> [Vec<Range<usize>>; 2] {
        let columns = pieces(self.heads * self.width, self.task_heads * self.width);
        [self.samples.iter().map(|sample| sample.queries.clone()).collect(), columns.collect()]
    }

    /// One head of one sample, of a tensor shaped like the queries.
    pub fn query_head<'v>(&self, values: Floats<'v>, sample: &Sample, head: usize) -> Factor<'v> {
        let pitch = self.heads * self.width;
        let first = sample.queries.start * pitch + head * self.width;
        Factor::new(values, first, [sample.queries.len(), self.width], [pitch, 1])
    }

    /// The keys or values that serve `task`.
    pub fn kv_head<'v>(&self, values: Floats<'v>, Task { sample, heads }: &Task) -> Factor<'v> {
        let (pitch, head) =
            (self.kv_heads * self.width, heads.start / (self.heads / self.kv_heads));
        let first = sample.keys.start * pitch + head * self.width;
        Factor::new(values, first, [sample.keys.len(), self.width], [pitch, 1])
    }

    /// Where the log-sum-exp of a sample's first query is.
    pub fn first_statistic(&self, sample: &Sample, head: usize) -> usize {
        let (row, query) =
            (sample.queries.start / self.queries, sample.queries.start % self.queries);
        (row * self.heads + head) * self.queries + query
    }

    /// The step between rows of scores: whole vectors, and no multiple of the cache's period.
    pub fn score_pitch(&self) -> usize {
        let window = self.options.window.unwrap_or(usize::MAX);
        let most_seen = window.saturating_add(QUERY_BLOCK + self.tiles.width).min(self.most_keys);
        most_seen.next_multiple_of(2 * LANES) + LANES
    }

    /// The words in a head's keys or values, packed as `[width, keys]` and as `[keys, width]`.
    pub fn packed_lens(&self) -> [usize; 2] {
        let shapes = [[self.width, self.most_keys], [self.most_keys, self.width]];
        shapes.map(|shape| self.tiles.panels_len(shape).next_multiple_of(LANES))
    }

    pub fn scores_len(&self) -> usize {
        QUERY_BLOCK * self.score_pitch()
    }

    /// The words for a block of queries or of scores, as the left factor of a product.
    pub fn staging_len(&self) -> usize {
        staged_len([QUERY_BLOCK, self.score_pitch().max(self.width)])
    }

    /// The values in a head of the longest sample's keys.
    pub fn head_len(&self) -> usize {
        (self.most_keys * self.width).next_multiple_of(LANES)
    }
}
