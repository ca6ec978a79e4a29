//! Lookups and products with a table of which a few rows are replaced, with no copy of the table.

use std::rc::Rc;

use crate::Result;
use crate::accel::{Binary, DType};
use crate::tensor::{ShardMark, Tensor, Weight};

/// Rows that are used in place of a table's own.
pub(crate) struct ReplacedRows {
    /// Distinct rows of the whole table, of which this rank may hold a piece.
    pub ids: Rc<[u32]>,
    /// A row for each id.
    pub values: Tensor,
}

/// A replaced row that this rank's piece of the table has.
#[derive(Clone, Copy)]
struct HeldRow {
    /// Its place in the piece.
    row: usize,
    /// Its place among the replaced rows.
    slot: usize,
}

impl ReplacedRows {
    /// [`Tensor::embed_with_padding`] on `table` with these rows.
    pub fn embed(
        &self,
        table: &Weight,
        ids: &Tensor,
        padding: Option<u32>,
        dtype: DType,
    ) -> Result<Tensor> {
        let original = table.embed(ids, padding, dtype)?;
        let slots = self.slots_of(ids, table.stored())?;
        let padding_slot = self.ids.iter().position(|&id| Some(id) == padding);
        let slot_ids = slots.to_dtype(DType::U32)?.reshape(ids.shape())?;
        let replaced = self.values.look_up(&slot_ids, 1, padding_slot, dtype)?;
        replaced.select(&slots, &original)
    }

    /// What these rows add to `x.linear(weight, None)`.
    pub fn logit_changes(&self, x: &Tensor, weight: &Weight) -> Result<ColumnTerm> {
        let ids = Tensor::from_ids(&x.device, &self.ids, &[self.ids.len()])?;
        let original = weight.embed(&ids, None, self.values.dtype)?;
        let values = x.linear(&self.values.sub(&original)?, None)?;
        let held = self.held_by(weight.stored());
        let runs = held.chunk_by(|a, b| (a.row + 1, a.slot + 1) == (b.row, b.slot));
        Ok(ColumnTerm { values, columns: Columns(runs.map(|run| (run[0], run.len())).collect()) })
    }

    fn held_by(&self, table: &Tensor) -> Vec<HeldRow> {
        let first = first_id(table);
        let held = |(slot, &id): (usize, &u32)| {
            let row = (id as usize).checked_sub(first).filter(|&row| row < table.shape()[0])?;
            Some(HeldRow { row, slot })
        };
        self.ids.iter().enumerate().filter_map(held).collect()
    }

    /// Each id's slot counted from 1, or 0 unless this rank replaces its row, as `[…, 1]`.
    fn slots_of(&self, ids: &Tensor, table: &Tensor) -> Result<Tensor> {
        let held = self.held_by(table);
        let first_row = held.iter().map(|held| held.row).min().unwrap_or(0);
        let last_row = held.iter().map(|held| held.row).max().unwrap_or(0);
        let mut slots = vec![0.0; last_row + 1 - first_row];
        for HeldRow { row, slot } in held {
            slots[row - first_row] = (slot + 1) as f32;
        }
        let slots = Tensor::from_slice(&table.device, &slots, &[slots.len(), 1])?;
        slots.look_up(ids, first_id(table) + first_row, None, DType::F32)
    }
}

fn first_id(table: &Tensor) -> usize {
    table.piece_along(0).map_or(0, ShardMark::start)
}

/// Values to add to a few columns of the logits.
#[derive(Clone)]
pub(crate) struct ColumnTerm {
    /// `[…, slots]`. Those of other ranks' rows are not used.
    pub(super) values: Tensor,
    pub(super) columns: Columns,
}

impl ColumnTerm {
    /// The sum, in the memory of `logits` if nothing else uses that.
    pub fn add_to(self, logits: Tensor) -> Result<Tensor> {
        let is_reused = logits.is_exclusive();
        let sum = if is_reused { logits.detach() } else { logits.copied()?.cut_like(&logits) };
        self.columns.add(&self.values.as_rows()?, &sum.as_rows()?)?;
        let term = self.detach();
        Ok(sum.with_gradient("add_columns", &[&self.values, &logits], move |dy, inputs| {
            inputs.add(0, || {
                let dvalues = term.zero_gradient()?;
                term.columns.copy(&dy.as_rows()?, &dvalues.as_rows()?)?;
                Ok(dvalues)
            })?;
            inputs.add(1, || Ok(dy))
        }))
    }

    pub(super) fn detach(&self) -> Self {
        Self { values: self.values.detach(), columns: self.columns.clone() }
    }

    pub(super) fn zero_gradient(&self) -> Result<Tensor> {
        let zeros = self.values.sibling(self.values.shape())?;
        zeros.write_constant(0.0)?;
        Ok(zeros)
    }
}

/// Runs of neighbouring columns of the logits: each one's first, and its length.
#[derive(Clone)]
pub(super) struct Columns(Rc<[(HeldRow, usize)]>);

impl Columns {
    /// Adds each column of `by_slot` to its column of `logits`, in place.
    pub fn add(&self, by_slot: &Tensor, logits: &Tensor) -> Result<()> {
        self.0.iter().try_for_each(|&(HeldRow { row, slot }, len)| {
            logits.narrow(1, row, len)?.update(Binary::Add, &by_slot.narrow(1, slot, len)?)
        })
    }

    /// Overwrites each column of `by_slot` with its column of `logits`.
    pub fn copy(&self, logits: &Tensor, by_slot: &Tensor) -> Result<()> {
        self.0.iter().try_for_each(|&(HeldRow { row, slot }, len)| {
            by_slot.narrow(1, slot, len)?.write_from(&logits.narrow(1, row, len)?)
        })
    }
}
