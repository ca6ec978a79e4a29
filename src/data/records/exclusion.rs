//! The keys by which data marks a record or a message as not to be learnt.

use super::{Object, cells};
use crate::data::notes::Note;
use crate::messages::{Checked, SettingNames, shortened};

/// 0 or false excludes.
const WEIGHTS: &[&str] = &[
    "weight",
    "train",
    "training",
    "trainable",
    "train_on",
    "learn",
    "loss",
    "loss_mask",
    "loss_scale",
    "loss_weight",
    "step_loss_mask",
];
/// 1 or true excludes.
const MASKS: &[&str] = &["masked", "ignore", "skip", "exclude", "no_loss"];
/// Tools disagree on whether a true `mask` is learnt.
const AMBIGUOUS: &str = "mask";
/// These mark parts of a text.
const SPANS: &[&str] = &["train_detail", "training_detail", "completion_mask", "assistant_masks"];

/// What a key says of its record or message.
struct Marking {
    key: String,
    weight: f64,
}

/// Takes the markings out of `record`, and returns the key that excludes it, if one does. A text
/// `has_class`, so its `label` is no verdict.
pub(super) fn key_that_excludes_record(
    record: &mut Object,
    has_class: bool,
    names: SettingNames,
    notes: &mut Vec<Note>,
) -> Checked<Option<String>> {
    let mut markings = take_markings(record, names)?;
    if !has_class && let Some(label) = record.get("label") {
        if let Some(is_good) = cells::flag(label) {
            record.shift_remove("label");
            markings.push(Marking { key: "label".into(), weight: is_good.into() });
        } else if cells::number(label) == Some(0.0) {
            let setting = names.columns;
            return Err(format!(
                "`label` is 0, which may mark a bad answer or be a class; to leave such records \
                 out give {setting} weight=label, and to learn them {setting} label="
            ));
        }
    }
    for Marking { key, weight } in markings {
        if weight == 0.0 {
            return Ok(Some(key));
        }
        if weight != 1.0 {
            notes.push(Note::unused_key(&key));
        }
    }
    Ok(None)
}

/// Takes the markings out of `message`, and returns whether they let it be learnt.
pub(super) fn may_be_learnt(
    message: &mut Object,
    is_answer: bool,
    names: SettingNames,
    notes: &mut Vec<Note>,
) -> Checked<bool> {
    let mut markings = take_markings(message, names)?;
    if let Some(weight) = message.get("label").and_then(cells::number) {
        message.shift_remove("label");
        markings.push(Marking { key: "label".into(), weight });
    }
    if let Some(key) = message.keys().find(|key| is_marking(key)) {
        let ignoring = ignoring(key, names);
        return Err(format!(
            "its `{key}` is not a number, true or false; correct it, or {ignoring}"
        ));
    }
    for Marking { key, weight } in markings {
        match (is_answer, weight) {
            (true, 0.0) => {
                notes.push(Note::ExcludedAnswer(key));
                return Ok(false);
            }
            (true, 1.0) | (false, 0.0) => {}
            (true, _) => notes.push(Note::UnusedWeight(key)),
            (false, _) => notes.push(Note::UnlearntMessage(key)),
        }
    }
    Ok(true)
}

fn is_marking(key: &str) -> bool {
    WEIGHTS.contains(&key) || MASKS.contains(&key)
}

/// A key whose value is other text, such as `"train": "express"`, stays.
fn take_markings(object: &mut Object, names: SettingNames) -> Checked<Vec<Marking>> {
    object.retain(|key, value| !(is_marking(key) && cells::is_blank(value)));
    let mut markings = Vec::new();
    for (key, value) in object.iter().filter(|(_, value)| !cells::is_blank(value)) {
        let (number, setting) = (cells::number(value), names.columns);
        if SPANS.contains(&key.as_str())
            || (is_marking(key) || key == AMBIGUOUS) && cells::is_list(value)
        {
            return Err(format!(
                "`{key}` marks parts of it, but only whole answers can be left out; give those a \
                 `weight` of 0, or {}",
                ignoring(key, names)
            ));
        }
        let Some(number) = number else { continue };
        if key == AMBIGUOUS {
            return Err(format!(
                "`{key}` can mean learnt or not learnt; give {setting} weight={key} if true is \
                 learnt, or {setting} masked={key} if it is not"
            ));
        }
        if is_marking(key) {
            let weight =
                if MASKS.contains(&key.as_str()) { (number == 0.0).into() } else { number };
            markings.push(Marking { key: key.clone(), weight });
        }
    }
    for marking in &markings {
        object.shift_remove(&marking.key);
    }
    Ok(markings)
}

fn ignoring(key: &str, names: SettingNames) -> String {
    format!("ignore it with {} {}=", names.columns, shortened(key))
}
