//! The names that the Hub allows for a model or a data set.

use crate::models::hf::weights::file_names::stays_inside;

/// The id and the revision in `owner/name@revision`, or `None` if the Hub would not allow them.
pub(crate) fn split_revision(name: &str) -> Option<(&str, &str)> {
    let (id, revision) = name.split_once('@').unwrap_or((name, "main"));
    let is_valid = id.split('/').count() <= 2 && id.split('/').all(is_name_part);
    (is_valid && stays_inside(revision)).then_some((id, revision))
}

/// A data set always has an owner.
pub(crate) fn is_dataset_id(name: &str) -> bool {
    split_revision(name).is_some_and(|(id, _)| id.contains('/'))
}

/// The cache joins the parts with `--`, so they may not hold it.
fn is_name_part(part: &str) -> bool {
    (1..=96).contains(&part.len())
        && part.bytes().all(is_plain)
        && part.trim_matches(['-', '.']) == part
        && !part.contains("--")
        && !part.contains("..")
}

pub(crate) fn is_plain(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)
}
