//! The kinds of folder, as transformers reads each.

use crate::models::hf::Nesting;

/// One `model_type` whose folders hold more than a text model.
#[derive(Debug)]
pub(in crate::models) struct Release {
    pub model_type: &'static str,
    /// The family that computes its text model.
    pub text_type: &'static str,
    /// `None` if the config is the text model's own, and only the files hold more.
    pub wrapper: Option<Wrapper>,
}

/// A class in transformers that has the text model beside towers, and a `text_config` for it.
#[derive(Debug)]
pub(in crate::models) struct Wrapper {
    pub class: &'static str,
    /// Where transformers saves the text model's tensors.
    pub nesting: Nesting,
    /// The default of the outer `tie_word_embeddings`. The text model's own has no effect.
    pub ties_embeddings: bool,
    /// Whether `text_config` may name another family, with a `model_type` of its own.
    pub takes_any_family: bool,
    /// Keys that the class does not read, with the JSON that makes the family compute as it does.
    pub fixed: &'static [(&'static str, &'static str)],
}

const GEMMA4: Wrapper = Wrapper {
    class: "Gemma4ForConditionalGeneration",
    nesting: Nesting::NESTED,
    ties_embeddings: true,
    takes_any_family: false,
    fixed: &[],
};

pub(in crate::models) const RELEASES: &[Release] = &[
    Release {
        model_type: "mistral3",
        text_type: "mistral",
        wrapper: Some(Wrapper {
            class: "Mistral3ForConditionalGeneration",
            nesting: Nesting::LLAVA,
            takes_any_family: true,
            ..GEMMA4
        }),
    },
    Release {
        model_type: "gemma3",
        text_type: "gemma3_text",
        wrapper: Some(Wrapper {
            class: "Gemma3ForConditionalGeneration",
            nesting: Nesting::LLAVA,
            fixed: &[("final_logit_softcapping", "null")],
            ..GEMMA4
        }),
    },
    Release { model_type: "gemma4", text_type: "gemma4_text", wrapper: Some(GEMMA4) },
    Release {
        model_type: "gemma4_unified",
        text_type: "gemma4_unified_text",
        wrapper: Some(Wrapper { class: "Gemma4UnifiedForConditionalGeneration", ..GEMMA4 }),
    },
    Release {
        model_type: "qwen3_5",
        text_type: "qwen3_5_text",
        wrapper: Some(Wrapper {
            class: "Qwen3_5ForConditionalGeneration",
            ties_embeddings: false,
            ..GEMMA4
        }),
    },
    Release { model_type: "gemma4_text", text_type: "gemma4_text", wrapper: None },
    Release { model_type: "gemma4_unified_text", text_type: "gemma4_unified_text", wrapper: None },
    Release { model_type: "qwen3_5_text", text_type: "qwen3_5_text", wrapper: None },
];
