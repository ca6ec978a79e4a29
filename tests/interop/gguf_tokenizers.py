"""Small tokenizers in each style that a GGUF export recognises, and in some that it refuses."""

import json

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

# llama.cpp's patterns for Tekken and GPT-4o know no marks, and no capitals beyond ASCII.
PLAIN_TEXTS = [
    "Ahoy, matey! We'll sail at 06:45; they'RE 1234567 leagues off (or 3.14?), aren't they?",
    "naïve café, straße; привет, мир! 你好，世界。こんにちは 안녕 مرحبا ٣٤٥ γειά 🦜🏴",
    "fn camelCase() {\n\tlet HTTPServer = a/b;\r\n\n\n    x  +=   10_000;/\n}  \n 7  8",
]
TEXTS = [*PLAIN_TEXTS, "नमस्ते दुनिया, สวัสดีครับ, ПриветМир Éa ½ ²"]
CHAT = "<turn>user\nAhoy there<done>\n<turn> <think>hm</s>"
TEMPLATE = "{% for message in messages %}<turn>{{ message.content }}<done>{% endfor %}"
SPECIAL = ["<unk>", "<s>", "</s>", "<turn>", "<done>", "<stop>", "<|im_end|>"]

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD, SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
DIGIT, DIGITS, SYMBOLS = r"\p{N}", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+"


def uncased(digits, letters=r"\p{L}", symbols=SYMBOLS):
    return rf"{CONTRACTION}|{LEAD}{letters}+|{digits}|{symbols}[\r\n]*|{SPACES}"


def cased(digits, ending=""):
    words = f"{LEAD}{UPPER}*{LOWER}+{ending}|{LEAD}{UPPER}+{LOWER}*{ending}"
    return rf"{words}|{digits}|{SYMBOLS}[\r\n/]*|{SPACES}"


def split(pattern, behavior="isolated"):
    return pre_tokenizers.Split(Regex(pattern), behavior, invert=behavior == "removed")


# By llama.cpp's name: the step before `ByteLevel`, and `ignore_merges`.
BYTE_LEVEL = {
    "gpt-2": (None, False),
    "smollm": (pre_tokenizers.Digits(individual_digits=True), False),
    "llama-bpe": (split(uncased(DIGITS)), True),
    "dbrx": (split(uncased(DIGITS), "removed"), False),
    "qwen2": (split(uncased(DIGIT)), False),
    "qwen35": (split(uncased(DIGIT, r"[\p{L}\p{M}]", r" ?[^\s\p{L}\p{M}\p{N}]+")), False),
    "tekken": (split(cased(DIGIT)), True),
    "gpt-4o": (split(cased(DIGITS, f"{CONTRACTION}?"), "removed"), False),
}


def changed(tokenizer, change):
    definition = json.loads(tokenizer.to_str())
    change(definition["model"])
    return Tokenizer.from_str(json.dumps(definition))


def add_markers(tokenizer, has_start):
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    if has_start:
        start = [("<s>", tokenizer.token_to_id("<s>"))]
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=start)
    return tokenizer


def byte_level(name, **overrides):
    """Its merges are learnt from unsplit text, so that a wrong split gives other ids. No merge
    makes the word "Ahoy", which only `ignore_merges` finds."""
    step, ignore_merges = BYTE_LEVEL[name]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=700, initial_alphabet=alphabet, max_token_length=4, show_progress=False
    )
    tokenizer.train_from_iterator([text.replace("Ahoy", "") for text in TEXTS], trainer)

    def change(model):
        model["vocab"]["Ahoy"] = len(model["vocab"])
        model["ignore_merges"] = overrides.get("ignore_merges", ignore_merges)

    tokenizer = changed(tokenizer, change)
    use_regex = not isinstance(step, pre_tokenizers.Split)
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([step, last]) if step else last
    tokenizer.decoder = decoders.ByteLevel()
    if name.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    return add_markers(tokenizer, has_start=ignore_merges)


def sentencepiece(normalizer=None, pre_tokenizer=None, byte_count=256):
    """It has not seen the last text, for which it falls back to bytes."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    special = [*SPECIAL[:3], *(f"<0x{byte:02X}>" for byte in range(byte_count))]
    trainer = trainers.BpeTrainer(vocab_size=500, special_tokens=special, show_progress=False)
    lines = [line for text in PLAIN_TEXTS for line in text.replace(" ", "▁").split("\n")]
    tokenizer.train_from_iterator(lines, trainer)
    definition = json.loads(tokenizer.to_str()) | {"added_tokens": []}
    tokenizer = Tokenizer.from_str(json.dumps(definition))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps)
    return add_markers(tokenizer, has_start=True)


def metaspace(scheme, split=False):
    return sentencepiece(None, pre_tokenizers.Metaspace(prepend_scheme=scheme, split=split))


def recognised():
    """By name, each tokenizer with the texts on which llama.cpp must agree with it."""
    replace = normalizers.Replace(" ", "▁")
    prepend = normalizers.Sequence([normalizers.Prepend("▁"), replace])
    gemma = sentencepiece(replace, pre_tokenizers.Split(" ", "merged_with_previous"))
    gemma.add_tokens([AddedToken("▁▁", normalized=False)])
    phi3 = sentencepiece(prepend)
    stripping = [*SPECIAL[2:], "<think>"]
    phi3.add_special_tokens([AddedToken(token, rstrip=True, special=True) for token in stripping])
    phi3.add_special_tokens(["<|endoftext|>"])
    everything = [*TEXTS, CHAT, "  Ahoy"]
    texts = {"tekken": [*PLAIN_TEXTS, CHAT], "gpt-4o": [*PLAIN_TEXTS, CHAT]}
    return {name: (byte_level(name), texts.get(name, everything)) for name in BYTE_LEVEL} | {
        "llama 2": (sentencepiece(prepend), everything),
        "phi-3": (phi3, everything),
        "mistral": (metaspace("first"), TEXTS),
        "mistral, chat": (metaspace("first"), [CHAT, "  Ahoy", *(f"<s>{text}" for text in TEXTS)]),
        "metaspace, always": (metaspace("always"), [*TEXTS, "<turn>Ahoy"]),
        "gemma3": (gemma, everything),
        "gemma4": (gemma, everything),
    }


def unknown():
    """Tokenizers, each with the words that its refusal must have."""
    other_pattern, lowercase, spaced = (byte_level("gpt-2") for _ in range(3))
    steps = [split(uncased(r"\p{N}{1,2}")), pre_tokenizers.ByteLevel(False, use_regex=False)]
    other_pattern.pre_tokenizer = pre_tokenizers.Sequence(steps)
    lowercase.normalizer = normalizers.Lowercase()
    spaced.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    words = add_markers(Tokenizer(models.WordLevel({"<unk>": 0}, "<unk>")), has_start=False)
    return [
        ("`pre_tokenizer`", other_pattern),
        ("`pre_tokenizer`", spaced),
        ("`pre_tokenizer`", metaspace("first", split=True)),
        ("`normalizer`", lowercase),
        ("`ignore_merges`", byte_level("qwen2", ignore_merges=True)),
        ("<0xFE>", sentencepiece(normalizers.Replace(" ", "▁"), byte_count=254)),
        ("WordLevel", words),
    ]
