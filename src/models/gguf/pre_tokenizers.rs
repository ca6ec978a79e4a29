//! The ways of splitting text that llama.cpp knows by name, as `tokenizer.json` writes them.

use serde_json::{Value, json};

/// How a byte-level BPE splits a text into words.
pub(super) struct PreTokenizer {
    /// The values of `tokenizer.ggml.pre` that llama.cpp treats alike. An export has the first.
    pub names: &'static [&'static str],
    pub splits: &'static [Split<'static>],
    /// Whether a word that is in the vocabulary is one token, whatever the merges give.
    pub ignore_merges: bool,
    /// Whether the models that have it normalise text to NFC. llama.cpp never does.
    pub usually_nfc: bool,
    /// Whether llama.cpp's pattern takes case from ASCII alone, and marks as no part of a word.
    pub is_approximate: bool,
}

/// One step of splitting, which divides the pieces of the step before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Split<'a> {
    /// Each digit is a piece.
    Digits,
    /// The pattern that is built into `ByteLevel`.
    Gpt2,
    /// Each match is a piece, and so is the text between two matches.
    Pattern(&'a str),
}

const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN35: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT4O: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

const GPT2: PreTokenizer = PreTokenizer {
    names: &["gpt-2", "phi-2", "mpt", "olmo"],
    splits: &[Split::Gpt2],
    ignore_merges: false,
    usually_nfc: false,
    is_approximate: false,
};

pub(super) const PRE_TOKENIZERS: &[PreTokenizer] = &[
    GPT2,
    PreTokenizer {
        names: &["smollm", "starcoder", "refact"],
        splits: &[Split::Digits, Split::Gpt2],
        ..GPT2
    },
    PreTokenizer {
        names: &["llama-bpe", "llama3", "llama-v3"],
        splits: &[Split::Pattern(LLAMA3)],
        ignore_merges: true,
        ..GPT2
    },
    PreTokenizer { names: &["dbrx", "smaug-bpe"], splits: &[Split::Pattern(LLAMA3)], ..GPT2 },
    PreTokenizer {
        names: &["qwen2", "deepseek-r1-qwen"],
        splits: &[Split::Pattern(QWEN2)],
        usually_nfc: true,
        ..GPT2
    },
    PreTokenizer {
        names: &["qwen35"],
        splits: &[Split::Pattern(QWEN35)],
        usually_nfc: true,
        ..GPT2
    },
    PreTokenizer {
        names: &["tekken"],
        splits: &[Split::Pattern(TEKKEN)],
        ignore_merges: true,
        is_approximate: true,
        ..GPT2
    },
    PreTokenizer {
        names: &["gpt-4o"],
        splits: &[Split::Pattern(GPT4O)],
        is_approximate: true,
        ..GPT2
    },
];

impl PreTokenizer {
    pub fn named(name: &str) -> Option<&'static Self> {
        PRE_TOKENIZERS.iter().find(|known| known.names.contains(&name))
    }

    /// Those that split as the `pre_tokenizer` of a `tokenizer.json` does.
    pub fn matching(pre_tokenizer: &Value) -> Vec<&'static Self> {
        let mut steps = Vec::from_iter(steps_of(pre_tokenizer, "pretokenizers").iter().cloned());
        // A file may have line breaks in a pattern, or their escapes.
        for step in &mut steps {
            if let Some(Value::String(pattern)) = step.pointer_mut("/pattern/Regex") {
                *pattern = pattern.replace('\r', r"\r").replace('\n', r"\n");
            }
        }
        let splits = splits_of(&steps);
        PRE_TOKENIZERS.iter().filter(|known| splits.as_deref() == Some(known.splits)).collect()
    }

    /// The `normalizer` of a `tokenizer.json`.
    pub fn normalizer_json(&self) -> Value {
        if self.usually_nfc { json!({"type": "NFC"}) } else { Value::Null }
    }

    /// The `pre_tokenizer` of a `tokenizer.json`.
    pub fn pre_tokenizer_json(&self) -> Value {
        let step = |split: &Split| match split {
            Split::Digits => Some(json!({"type": "Digits", "individual_digits": true})),
            Split::Pattern(pattern) => Some(json!({
                "type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false,
            })),
            Split::Gpt2 => None,
        };
        let byte_level = json!({
            "type": "ByteLevel",
            "add_prefix_space": false,
            "trim_offsets": false,
            "use_regex": self.splits.contains(&Split::Gpt2),
        });
        let steps = Vec::from_iter(self.splits.iter().filter_map(step).chain([byte_level]));
        json!({"type": "Sequence", "pretokenizers": steps})
    }
}

/// The steps of a normalizer or a pre-tokenizer: none, one, or those at the `key` of a sequence.
pub(super) fn steps_of<'a>(stage: &'a Value, key: &str) -> &'a [Value] {
    match stage[key].as_array() {
        Some(steps) => steps,
        None if stage.is_null() => &[],
        None => std::slice::from_ref(stage),
    }
}

/// `None` unless the steps only split, and then map the bytes to characters.
fn splits_of(steps: &[Value]) -> Option<Vec<Split<'_>>> {
    let (last, earlier) = steps.split_last()?;
    if last["type"] != "ByteLevel" || last["add_prefix_space"] == true {
        return None;
    }
    let built_in = (last["use_regex"] != false).then_some(Some(Split::Gpt2));
    earlier.iter().map(split_of).chain(built_in).collect()
}

fn split_of(step: &Value) -> Option<Split<'_>> {
    let is_isolating = step["behavior"] == "Isolated";
    // Every known pattern matches all of a text, so keeping only the matches is the same.
    let keeps_matches = step["behavior"] == "Removed" && step["invert"] == true;
    match step["type"].as_str()? {
        "Digits" if step["individual_digits"] == true => Some(Split::Digits),
        "Split" if is_isolating || keeps_matches => {
            step["pattern"]["Regex"].as_str().map(Split::Pattern)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_is_recognised_by_its_json_and_a_changed_one_is_not() {
        for known in PRE_TOKENIZERS {
            let mut json = known.pre_tokenizer_json();
            assert!(PreTokenizer::matching(&json).iter().any(|found| found.names == known.names));
            let steps = json["pretokenizers"].as_array_mut().unwrap();
            steps.insert(0, json!({"type": "Punctuation", "behavior": "Isolated"}));
            assert!(PreTokenizer::matching(&json).is_empty(), "{:?}", known.names);
        }
    }
}
