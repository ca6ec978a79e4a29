//! The tokens whose rows a LoRA run trains, because the model never learnt them.

use super::source::ModelSource;
use crate::Result;
use crate::messages::harmless;
use crate::models::hf::untrained_rows;
use crate::models::{AnyModel, token_rows};
use crate::units::counted;

const MOST_NAMED: usize = 6;

/// Those of the `used` ids whose rows the model's own training never reached, in their order.
pub(super) fn untrained_tokens(source: &ModelSource, used: &[u32]) -> Result<Vec<u32>> {
    if let Some(gguf) = source.gguf() {
        return untrained_rows::untrained_among(gguf.tables(), used);
    }
    match source.weights() {
        Some(files) => untrained_rows::untrained_tokens(files, used),
        None => Ok(Vec::new()),
    }
}

/// The summary's line on the rows that train, if `model` has any.
pub(super) fn describe_token_rows(source: &ModelSource, model: &AnyModel) -> Option<String> {
    let mut ids =
        Vec::from_iter(token_rows(&model.layer).iter().flat_map(|rows| rows.ids.to_vec()));
    ids.sort_unstable();
    ids.dedup();
    let name = |&id: &u32| match source.tokenizer.decode(&[id]) {
        Ok(text) if !text.trim().is_empty() => harmless(&text).replace('\n', " "),
        _ => format!("id {id}"),
    };
    let mut names = Vec::from_iter(ids.iter().take(MOST_NAMED).map(name)).join(", ");
    if ids.len() > MOST_NAMED {
        names += &format!(" and {} more", ids.len() - MOST_NAMED);
    }
    let tokens = counted(ids.len(), "token");
    (!ids.is_empty()).then(|| format!("the embeddings of {tokens} train too: {names}"))
}
