//! Finds the rows of a token table that training never set apart, from its weight file.
//!
//! An embedding's unused row gets no gradient, and decays towards zero. An output layer's unused
//! rows all get the same gradient, and so become twins.

use std::collections::HashMap;

use super::export::SLAB_VALUES;
use super::weights::{StoredTensor, WeightFiles};
use crate::Result;
use crate::workers::in_parallel;

/// The ends of the names of token embeddings and output layers.
const TABLE_NAMES: [&str; 3] = ["embed_tokens.weight", "wte.weight", "lm_head.weight"];

/// A row is near zero if its length is below this share of the median row's.
const NEAR_ZERO: f32 = 0.01;
/// Two rows are twins if their distance is below this share of their length: a cosine of 0.999.
/// SmolLM2's unused rows have 0.9998, and its chat markers 0.993 once instruction tuning used them.
const TWIN_DISTANCE: f32 = 0.045;

const SIGNATURE_BITS: usize = u128::BITS as usize;
/// Twins differ in about one bit of their signatures, so they almost always agree in a whole band.
const BANDS: usize = 4;
/// Band 0 has every fourth bit, so that all bands have their share of a narrow row.
const FIRST_BAND: u128 = u128::MAX / ((1 << BANDS) - 1);
/// The most rows that are read again to compare with one.
const MOST_CANDIDATES: usize = 8;
const MAX_THREADS: usize = 8;

/// A tensor in a file, of which rows can be read if it is a matrix.
pub(crate) trait TokenTable: Sync {
    fn shape(&self) -> &[usize];
    fn read_rows(&self, first: usize, count: usize) -> Result<Vec<f32>>;
}

impl TokenTable for StoredTensor {
    fn shape(&self) -> &[usize] {
        Self::shape(self)
    }

    fn read_rows(&self, first: usize, count: usize) -> Result<Vec<f32>> {
        self.read_box_whole(&[first, 0], &[count, self.shape()[1]])
    }
}

/// Those of `ids` whose row is near zero or has a twin, in any token table of `files`.
pub(crate) fn untrained_tokens(files: &WeightFiles, ids: &[u32]) -> Result<Vec<u32>> {
    untrained_among(files.tensors().map(|(name, tensor)| (name, tensor as _)), ids)
}

/// Like [`untrained_tokens`], for `tensors` under transformers' names.
pub(crate) fn untrained_among<'a>(
    tensors: impl Iterator<Item = (&'a str, &'a dyn TokenTable)>,
    ids: &[u32],
) -> Result<Vec<u32>> {
    let mut tables = Vec::new();
    for (name, tensor) in tensors {
        let is_matrix = tensor.shape().len() == 2 && !tensor.shape().contains(&0);
        if is_matrix && TABLE_NAMES.iter().any(|ending| name.ends_with(ending)) {
            tables.push(IndexedTable::read(tensor)?);
        }
    }
    let mut untrained = Vec::new();
    for &id in ids {
        for table in &tables {
            if table.is_untrained(id as usize)? {
                untrained.push(id);
                break;
            }
        }
    }
    Ok(untrained)
}

/// What is kept of a row. Its sums have a fixed order, so every processor finds the same.
struct RowSummary {
    length: f32,
    /// The signs of the sums of every 128th value. Rows at a small angle share most of them.
    signature: u128,
}

impl RowSummary {
    fn of(row: &[f32]) -> Self {
        let (mut sums, mut squares) = ([0.0; SIGNATURE_BITS], [0.0; SIGNATURE_BITS]);
        for values in row.chunks(SIGNATURE_BITS) {
            for ((sum, square), value) in sums.iter_mut().zip(&mut squares).zip(values) {
                *sum += value;
                *square += value * value;
            }
        }
        let signature = sums.iter().fold(0, |bits, &sum: &f32| bits << 1 | u128::from(sum > 0.0));
        Self { length: squares.iter().sum::<f32>().sqrt(), signature }
    }

    /// Each band's number, with its bits.
    fn bands(&self) -> impl Iterator<Item = (usize, u128)> {
        (0..BANDS).map(|band| (band, self.signature & FIRST_BAND << band))
    }
}

/// A table that stays on disk, with an index that finds a row's near neighbours.
struct IndexedTable<'a> {
    tensor: &'a dyn TokenTable,
    rows: Vec<RowSummary>,
    rows_by_band: HashMap<(usize, u128), Vec<usize>>,
    median_length: f32,
}

impl<'a> IndexedTable<'a> {
    /// Reads the table once, a slab at a time.
    fn read(tensor: &'a dyn TokenTable) -> Result<Self> {
        let (count, width) = (tensor.shape()[0], tensor.shape()[1]);
        let slab_rows = (SLAB_VALUES / width).max(1);
        let summarise = |&first: &usize| {
            let slab = tensor.read_rows(first, slab_rows.min(count - first))?;
            Ok(Vec::from_iter(slab.chunks(width).map(RowSummary::of)))
        };
        let slab_starts = Vec::from_iter((0..count).step_by(slab_rows));
        let slabs = in_parallel(&slab_starts, MAX_THREADS, summarise)?;
        let rows = Vec::from_iter(slabs.into_iter().flatten());

        let mut rows_by_band: HashMap<_, Vec<usize>> = HashMap::new();
        for (row, summary) in rows.iter().enumerate() {
            summary.bands().for_each(|band| rows_by_band.entry(band).or_default().push(row));
        }
        let mut lengths = Vec::from_iter(rows.iter().map(|row| row.length));
        let median_length = *lengths.select_nth_unstable_by(count / 2, f32::total_cmp).1;
        Ok(Self { tensor, rows, rows_by_band, median_length })
    }

    fn is_untrained(&self, row: usize) -> Result<bool> {
        let Some(summary) = self.rows.get(row) else { return Ok(false) };
        if summary.length < NEAR_ZERO * self.median_length {
            return Ok(true);
        }
        let limit = TWIN_DISTANCE * summary.length;
        for other in self.likeliest_twins(row, limit) {
            if distance(&self.tensor.read_rows(row, 1)?, &self.tensor.read_rows(other, 1)?) < limit
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The rows that share a band with `row` and may be within `limit` of it, the likeliest first.
    fn likeliest_twins(&self, row: usize, limit: f32) -> impl Iterator<Item = usize> {
        let summary = &self.rows[row];
        let mut candidates = Vec::new();
        for &other in summary.bands().flat_map(|band| &self.rows_by_band[&band]) {
            let RowSummary { length, signature } = self.rows[other];
            if other != row && (length - summary.length).abs() < limit {
                candidates.push(((signature ^ summary.signature).count_ones(), other));
            }
        }
        candidates.sort_unstable();
        candidates.dedup();
        candidates.into_iter().take(MOST_CANDIDATES).map(|(_, other)| other)
    }
}

fn distance(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| (a - b) * (a - b)).sum::<f32>().sqrt()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::models::hf::weights::WeightWriter;
    use crate::random::Stream;

    const ROWS: usize = 300;

    /// Random rows with a common direction, as real tables have.
    fn table(seed: u64, width: usize) -> Vec<Vec<f32>> {
        let stream = Stream::new(seed, 0);
        let value = |row: usize, column: usize| {
            stream.normal(column as u64) + stream.normal(((row + 1) * width + column) as u64)
        };
        (0..ROWS).map(|row| (0..width).map(|column| value(row, column)).collect()).collect()
    }

    /// Moves `row` to `other`, but for a `share` of their difference.
    fn approach(table: &mut [Vec<f32>], row: usize, other: usize, share: f32) {
        let target = table[other].clone();
        for (value, target) in table[row].iter_mut().zip(target) {
            *value = target + share * (*value - target);
        }
    }

    #[test]
    fn rows_near_zero_and_twins_are_found_in_either_table_and_no_others() -> Result<()> {
        for width in [12, 576] {
            let (mut embedding, mut output) = (table(1, width), table(2, width));
            embedding[7].iter_mut().for_each(|value| *value *= 1e-4);
            embedding[8].iter_mut().for_each(|value| *value *= 0.2);
            for twin in [20, 21, 299] {
                approach(&mut output, twin, 298, 0.02);
            }
            // A cosine of 0.993, as of a twin that has been trained a little.
            approach(&mut output, 22, 298, 0.12);

            let folder = tempfile::tempdir().unwrap();
            let names = ["model.embed_tokens.weight", "lm_head.weight"];
            let listed = names.map(|name| (name.to_owned(), vec![ROWS, width]));
            let mut writer =
                WeightWriter::single(folder.path(), "model.safetensors", listed.into())?;
            writer.write(&[embedding, output].concat().concat())?;
            writer.finish()?;
            let files = WeightFiles::open(folder.path())?.unwrap();
            let used = Vec::from_iter((0..298).chain([299, 1000]));
            assert_eq!(untrained_tokens(&files, &used)?, [7, 20, 21, 299], "width {width}");
        }
        Ok(())
    }
}
