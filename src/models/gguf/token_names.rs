//! Texts and keys to which llama.cpp's tokenizers give a meaning.

/// What SentencePiece writes for a space.
pub(super) const SPACE_MARK: &str = "▁";

/// The keys at whose tokens llama.cpp stops, besides `eos_token_id`.
pub(super) const END_KEYS: [&str; 2] = ["eot_token_id", "eom_token_id"];

/// In a model whose name has one of these, llama.cpp drops the white space after each added token
/// but [`PHI3_UNSTRIPPED`]. It fails if one of those or `</s>` is missing.
pub(super) const PHI3_NAMES: [&str; 2] = ["phi-3", "phi3"];
pub(super) const PHI3_UNSTRIPPED: [&str; 3] = ["<unk>", "<s>", "<|endoftext|>"];

/// Tokens at which llama.cpp stops whatever the file says.
pub(super) const ENDS_BY_TEXT: [&str; 10] = [
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
];
