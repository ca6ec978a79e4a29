//! `gradmesh export --format gguf` and `--format gguf-lora`.

use std::path::Path;

use super::console::note;
use super::export::host;
use super::staged_output::create_whole_file;
use super::train::{ModelFlags, ModelSource};
use crate::models::gguf::{Export, TensorType, TokenizerParts};
use crate::{Error, Result};

pub(super) fn export_model(flags: &ModelFlags, tensor_type: TensorType, out: &Path) -> Result<()> {
    create_whole_file(out, |staged| {
        let (source, export) = open(flags)?;
        let name = out.file_stem().unwrap_or_default().to_string_lossy();
        let mut notes =
            export.write_model(&tokenizer_parts(&source)?, &name, tensor_type, staged)?;
        let vocab_size = source.config.vocabulary().map_or(0, |vocabulary| vocabulary.size);
        notes.extend(source.tokenizer.missing_file_warning(vocab_size));
        print_notes(notes);
        Ok(())
    })
}

pub(super) fn export_adapter(
    flags: &ModelFlags,
    tensor_type: TensorType,
    out: &Path,
) -> Result<()> {
    create_whole_file(out, |staged| {
        let (source, export) = open(flags)?;
        let mut notes = export.write_adapter(tensor_type, staged)?;
        notes.extend(left_out_of_adapter(flags, &source)?);
        print_notes(notes);
        Ok(())
    })
}

fn open(flags: &ModelFlags) -> Result<(ModelSource, Export)> {
    let (source, model) = flags.open(&host()?)?;
    let export = Export::new(&model.layer, &source.config.text_json())?;
    Ok((source, export))
}

fn print_notes(notes: Vec<String>) {
    notes.iter().for_each(|text| note(format!("note: {text}")));
}

fn tokenizer_parts(source: &ModelSource) -> Result<TokenizerParts> {
    let (tokenizer, files) = (&source.tokenizer, source.tokenizer.files());
    let malformed = |problem| Error::Input(format!("cannot export the tokenizer: {problem}"));
    let named = files.special_tokens().map_err(malformed)?.into_iter();
    Ok(TokenizerParts {
        definition: tokenizer.definition()?,
        named_tokens: named.filter_map(|(key, text)| Some((key, text.as_str()?.into()))).collect(),
        start_tokens: tokenizer.start_tokens()?,
        end_tokens: end_tokens(source),
        end_of_turn: source.chat_template().ok().and_then(|template| template.end_token()),
        chat_templates: files.chat_templates().map_err(malformed)?,
    })
}

fn end_tokens(source: &ModelSource) -> Vec<u32> {
    source.config.vocabulary().map(|vocabulary| vocabulary.ends).unwrap_or_default()
}

/// What the adapter's folder changes in its base model's tokenizer. A LoRA file has no tokenizer.
fn left_out_of_adapter(flags: &ModelFlags, adapted: &ModelSource) -> Result<Vec<String>> {
    let (base, mut notes) = (flags.open_base()?, Vec::new());
    let template = |source: &ModelSource| source.tokenizer.files().chat_template("default").ok();
    if let Some(folder) = flags.adapter.as_ref().filter(|_| template(&base) != template(adapted)) {
        notes.push(format!(
            "a LoRA file cannot hold the adapter's chat template; give llama.cpp \
             --chat-template-file {}",
            folder.join("chat_template.jinja").display()
        ));
    }
    let (mut new_ends, base_ends) = (end_tokens(adapted), end_tokens(&base));
    new_ends.retain(|id| !base_ends.contains(id));
    for id in new_ends {
        notes.push(format!(
            "a LoRA file cannot hold the adapter's end token {:?}; give llama.cpp --override-kv \
             tokenizer.ggml.eot_token_id=int:{id}",
            adapted.tokenizer.decode(&[id])?
        ));
    }
    Ok(notes)
}
