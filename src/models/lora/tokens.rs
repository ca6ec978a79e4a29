//! The rows of the token embedding and of the output layer that train beside the adapters.

use std::collections::{BTreeSet, HashMap};

use serde_json::{Map, Value};

use super::config::MERGE_FIRST;
use super::targets::{OUTPUT_LAYER, named_layers};
use super::{Lora, NAME};
use crate::error::ensure;
use crate::models::hf::Nesting;
use crate::models::hf::config_keys::Checked;
use crate::nn::{Embedding, Layer, Linear, Param, TokenAdapter, TokenRows};
use crate::{Error, Result, Tensor};

/// PEFT's key for them in `adapter_config.json`.
pub(super) const CONFIG_KEY: &str = "trainable_token_indices";

/// The size of weights for which LoRA's usual learning rates are chosen.
const USUAL_WEIGHT_RMS: f64 = 0.02;

/// A layer whose weight has a row for each token.
pub(super) struct TokenTable {
    name: String,
    weight: Param,
    layer: Layer,
}

/// The ids that a saved adapter lists.
#[derive(Clone, Debug)]
pub(super) struct SavedIds {
    /// The end of a layer's name, or `None` for the token embedding.
    pub layer: Option<String>,
    pub ids: Vec<u32>,
}

impl Lora {
    /// New rows for each table of `model` that gets any. Tied tables share theirs.
    pub(super) fn new_token_rows(&self, model: &Layer) -> Result<Vec<(TokenTable, TokenRows)>> {
        let (mut tables, nesting) = (TokenTable::all_of(model), self.nesting(model));
        for table in &mut tables {
            table.name = nesting.name_of(&table.name);
        }
        ensure!(
            self.token_ids.is_empty() || tables.iter().any(TokenTable::is_embedding),
            NAME,
            "the model has no token embedding; leave out `trainable_tokens`"
        );
        let saved_ids = match &self.saved {
            Some(saved) => ids_by_table(&saved.config.token_ids, &tables)
                .map_err(|problem| saved.refusal(problem))?,
            None => vec![&[][..]; tables.len()],
        };
        let mut all: Vec<(TokenTable, TokenRows)> = Vec::new();
        for (table, saved_ids) in tables.into_iter().zip(saved_ids) {
            let rows = match all.iter().find(|(earlier, _)| earlier.weight == table.weight) {
                Some((_, tied)) => Some(tied.clone()),
                None => self.rows_of(&table, saved_ids)?,
            };
            all.extend(rows.map(|rows| (table, rows)));
        }
        Ok(all)
    }

    /// A loaded adapter's rows come first. The others start as the table's.
    fn rows_of(&self, table: &TokenTable, saved_ids: &[u32]) -> Result<Option<TokenRows>> {
        let known = BTreeSet::from_iter(saved_ids.iter().copied());
        let ids =
            Vec::from_iter(saved_ids.iter().chain(self.token_ids.difference(&known)).copied());
        let Some(&largest) = ids.iter().max() else { return Ok(None) };
        let (entries, width) = (table.weight.shape()[0], table.weight.shape()[1]);
        if largest as usize >= entries {
            return Err(Error::Input(format!(
                "LoRA cannot train the row of token {largest}, since `{}` has {entries} rows; use \
                 the model that has that token",
                table.name
            )));
        }
        let mut values = table.weight.rows_on_host(&ids)?;
        let rate_factor = rate_factor(&values);
        if let Some(saved) = self.saved.as_ref().filter(|_| !saved_ids.is_empty()) {
            let trained = saved.values(&table.rows_name(), &[saved_ids.len(), width])?;
            values[..trained.len()].copy_from_slice(&trained);
        }
        let values = Tensor::from_slice(table.weight.device(), &values, &[ids.len(), width])?;
        Ok(Some(TokenRows { ids: ids.into(), values: Param::from_tensor(&values)?, rate_factor }))
    }
}

/// Adam moves a weight by about the learning rate whatever its size, so large rows need a larger
/// rate to part from their twins in a short run. It is whole, so that all hosts find the same.
fn rate_factor(rows: &[f32]) -> f64 {
    let squares: f64 = rows.iter().map(|&value| f64::from(value) * f64::from(value)).sum();
    ((squares / rows.len() as f64).sqrt() / USUAL_WEIGHT_RMS).round().max(1.0)
}

/// The saved ids of each of the `tables`, matched by name as PEFT matches them.
fn ids_by_table<'a>(saved: &'a [SavedIds], tables: &[TokenTable]) -> Checked<Vec<&'a [u32]>> {
    let mut by_table = vec![&[][..]; tables.len()];
    for SavedIds { layer, ids } in saved {
        let is_named = |table: &TokenTable| match layer {
            Some(ending) => table.name.ends_with(ending),
            None => table.is_embedding(),
        };
        let index = tables.iter().position(is_named).filter(|&index| by_table[index].is_empty());
        let index = index.ok_or_else(|| {
            format!(
                "its `{CONFIG_KEY}` are for {:?}, which is not supported: only the token embedding \
                 and the output layer are, once each; {MERGE_FIRST}",
                layer.as_deref().unwrap_or("embed_tokens")
            )
        })?;
        by_table[index] = ids;
    }
    if let ([embedding, output], [input_ids, output_ids]) = (tables, &by_table[..])
        && embedding.weight == output.weight
        && !(output_ids.is_empty() || output_ids == input_ids)
    {
        return Err(format!(
            "its `{CONFIG_KEY}` differ for `{}` and `{}`, which are tied; use an adapter that has \
             the same for both",
            embedding.name, output.name
        ));
    }
    Ok(by_table)
}

impl TokenTable {
    /// The token embedding of `model` and then its output layer, as far as it has them.
    fn all_of(model: &Layer) -> Vec<Self> {
        let mut tables = Vec::from_iter(named_layers(model).into_iter().filter_map(Self::new));
        let output = tables.iter().position(|table| !table.is_embedding());
        let output = output.map(|index| tables.remove(index));
        // A table of positions is an `Embedding` too.
        let fits = |table: &Self| {
            output.as_ref().is_none_or(|output| output.weight.shape()[0] == table.weight.shape()[0])
        };
        let embedding = tables.into_iter().find(|table| table.is_embedding() && fits(table));
        embedding.into_iter().chain(output).collect()
    }

    fn new((name, layer): (String, Layer)) -> Option<Self> {
        let weight = match layer.downcast::<Embedding>() {
            Some(embedding) => embedding.weight.clone(),
            None if name == OUTPUT_LAYER => layer.downcast::<Linear>()?.weight.clone(),
            None => return None,
        };
        (weight.shape().len() == 2).then_some(Self { name, weight, layer })
    }

    fn is_embedding(&self) -> bool {
        self.layer.downcast::<Embedding>().is_some()
    }

    fn with_adapter<T>(&self, action: impl FnOnce(&TokenAdapter) -> T) -> Option<T> {
        match self.layer.downcast::<Embedding>() {
            Some(embedding) => Some(action(&embedding.token_adapter)),
            None => Some(action(&self.layer.downcast::<Linear>()?.token_adapter)),
        }
    }

    pub fn set_rows(&self, rows: TokenRows) {
        self.with_adapter(|adapter| adapter.set(rows));
    }

    fn rows(&self) -> Option<TokenRows> {
        self.with_adapter(|adapter| adapter.rows().cloned())?
    }

    /// The name of its rows' parameter.
    pub fn rows_name(&self) -> String {
        format!("{}.{}", self.name, TokenRows::NAME)
    }
}

/// Each table of `model` that has trained rows, with those. Tied tables come once.
fn tables_with_rows(model: &Layer) -> Vec<(TokenTable, TokenRows)> {
    let mut tables = TokenTable::all_of(model);
    tables.dedup_by(|a, b| a.weight == b.weight);
    tables.into_iter().filter_map(|table| table.rows().map(|rows| (table, rows))).collect()
}

/// The trained rows in `model`: the token embedding's, and then an untied output layer's.
pub(crate) fn token_rows(model: &Layer) -> Vec<TokenRows> {
    tables_with_rows(model).into_iter().map(|(_, rows)| rows).collect()
}

/// The same, by the id of the weight that each is part of.
pub(in crate::models) fn token_rows_by_weight(model: &Layer) -> HashMap<*const (), TokenRows> {
    tables_with_rows(model).into_iter().map(|(table, rows)| (table.weight.id(), rows)).collect()
}

/// The value of [`CONFIG_KEY`], if `model` has trained rows. PEFT ties the output layer itself.
pub(super) fn config_value(model: &Layer, nesting: Nesting) -> Option<Value> {
    let entry = |(table, rows): (TokenTable, TokenRows)| {
        (nesting.name_of(&table.name), Value::from(&rows.ids[..]))
    };
    let entries: Map<_, _> = tables_with_rows(model).into_iter().map(entry).collect();
    (!entries.is_empty()).then(|| entries.into())
}

/// Reads the value of [`CONFIG_KEY`]: a list of ids, or such lists by layer.
pub(super) fn parse_saved_ids(value: Option<&Value>) -> Checked<Vec<SavedIds>> {
    let lists = match value {
        None => Vec::new(),
        Some(Value::Object(lists)) => {
            lists.iter().map(|(layer, list)| (Some(layer.clone()), list)).collect()
        }
        Some(list) => vec![(None, list)],
    };
    let mut saved = Vec::new();
    for (layer, list) in lists {
        let id = |item: &Value| u32::try_from(item.as_u64()?).ok();
        let ids: Option<Vec<u32>> = list.as_array().and_then(|list| list.iter().map(id).collect());
        let ids = ids.filter(|ids| BTreeSet::from_iter(ids).len() == ids.len()).ok_or_else(|| {
            format!("`{CONFIG_KEY}` is not a list of distinct token ids, or such lists by layer; correct it")
        })?;
        if !ids.is_empty() {
            saved.push(SavedIds { layer, ids });
        }
    }
    Ok(saved)
}
