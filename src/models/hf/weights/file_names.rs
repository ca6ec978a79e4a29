//! Which files of a model hold its weights.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use crate::Result;
use crate::text_file::{bad_file, read_json};

pub(crate) const SINGLE_FILE: &str = "model.safetensors";
pub(crate) const INDEX_FILE: &str = "model.safetensors.index.json";

const INDEX_LIMIT_BYTES: u64 = 32 << 20;
const OTHER_FORMATS: &[&str] = &[
    "bin", "ckpt", "distcp", "ggml", "gguf", "h5", "keras", "msgpack", "npz", "onnx", "pt", "pth",
    "tflite",
];

/// Reads an index: for each tensor, its shard's path within the folder.
pub(crate) fn read_index(path: &Path) -> Result<BTreeMap<String, String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    const WHAT: &str = "weight index";
    let Index { weight_map } = read_json(path, WHAT, INDEX_LIMIT_BYTES)?;
    if weight_map.is_empty() {
        return Err(bad_file(WHAT, path, "it lists no tensors; download it again"));
    }
    if let Some(shard) = weight_map.values().find(|shard| !stays_inside(shard)) {
        let problem = format!("{shard:?} is outside its folder; list only files within the folder");
        return Err(bad_file(WHAT, path, problem));
    }
    Ok(weight_map)
}

/// Whether joining this `/`-separated path to a folder stays inside it, on every platform.
pub(crate) fn stays_inside(path: &str) -> bool {
    path.split('/').all(|part| {
        // Windows drops a name's trailing dots and spaces.
        !part.trim_end_matches(['.', ' ']).is_empty() && !part.contains(['\\', ':', '\0'])
    })
}

/// For a model with neither standard file: the problem, if these files hold weights after all.
pub(crate) fn unusable_weights(files: &[String]) -> Option<String> {
    let fixes = files.iter().filter_map(|file| Some((file, fix_for(file)?)));
    let (file, fix) = fixes.min_by_key(|(file, fix)| (fix.effort, *file))?;
    let advice = fix.advice;
    Some(format!("it has weights in {file}, but no {SINGLE_FILE} or {INDEX_FILE}; {advice}"))
}

/// What to do about a file of weights that cannot be read.
struct Fix {
    /// The message gives the fix of the least effort.
    effort: u8,
    advice: &'static str,
}

fn fix_for(file: &str) -> Option<Fix> {
    let name = file.to_ascii_lowercase();
    let is_safetensors = name.contains(".safetensors");
    let is_other = name.split('.').skip(1).any(|suffix| OTHER_FORMATS.contains(&suffix));
    let fix = |effort, advice| Some(Fix { effort, advice });
    if !(is_safetensors || is_other) || name == "training_args.bin" {
        None
    } else if name.starts_with("adapter_model") {
        fix(
            3,
            "name its base model with this folder as the adapter, or use PEFT's `merge_and_unload`",
        )
    } else if name.ends_with(".gguf") {
        fix(3, "name that file as the model, once it is on this machine")
    } else if is_other {
        fix(4, "load the model in transformers and write it with `save_pretrained`")
    } else if name.ends_with(".json") {
        fix(0, "copy that index to the standard name")
    } else if !name.ends_with(".safetensors") {
        fix(2, "finish the download")
    } else if name.starts_with("shard-") {
        fix(1, "it is a checkpoint, of which `gradmesh checkpoint export` makes a model")
    } else if name.contains("-of-") {
        fix(1, "download the index that lists the shards")
    } else {
        fix(1, "copy that file to model.safetensors, if it holds the whole model")
    }
}
