"""llama.cpp gives transformers' logits and token ids for what `gradmesh export` writes as GGUF,
and the blocks are those of the `gguf` package.

Usage: python tests/interop/gguf_export.py target/debug LLAMA_CPP_PREFIX
"""

import json
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import gguf
import gguf_tokenizers as styles
import libllama
import numpy as np
import torch
from huggingface_hub import snapshot_download
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)
from transformers.utils import logging

GRADMESH = Path(sys.argv[1]).resolve() / "gradmesh"
LLAMA_CPP = Path(sys.argv[2])
IDS = [(37 * at + 11) % 256 for at in range(40)]
# As a share of the largest logit. llama.cpp looks GELU up in a table of f16 values, and its L2
# norm takes the epsilon as a floor.
TOLERANCES = {"gpt2": 5e-3, "gemma3_text": 5e-3, "gemma4_text": 1e-2, "qwen3_5_text": 5e-4}
USUAL_TOLERANCE = 2e-5

TINY = {
    "vocab_size": 259,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "pad_token_id": 256,
    "bos_token_id": 257,
    "eos_token_id": 258,
}
GPT2 = {"vocab_size": 257, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_inner": 96}
GPT2 |= {"model_type": "gpt2", "bos_token_id": 256, "eos_token_id": 256}
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA = {"head_dim": 24, "sliding_window": 7, "num_hidden_layers": 4}
GEMMA |= {"layer_types": [SLIDING, FULL] * 2}
GEMMA4 = GEMMA | {"global_head_dim": 32, "vocab_size_per_layer_input": 259}
GEMMA4 |= {"hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2}
QWEN35 = {"num_hidden_layers": 4, "head_dim": 32, "linear_num_key_heads": 2}
QWEN35 |= {"linear_num_value_heads": 6, "linear_key_head_dim": 16, "linear_value_head_dim": 16}


def tiny(model_type, **keys):
    return TINY | {"model_type": model_type} | keys


def rope(kind, original=None, **keys):
    length = {"original_max_position_embeddings": original} if original else {}
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0} | length | keys}


def long_rope(pairs, **keys):
    short, long = ([1 + step * pair for pair in range(pairs)] for step in (0.3, 2.0))
    lengths = {"original_max_position_embeddings": 256}
    return lengths | rope("longrope", 256, short_factor=short, long_factor=long, **keys)


def rope_by_layer(sliding, full):
    return {"rope_parameters": {SLIDING: sliding["rope_parameters"], FULL: full["rope_parameters"]}}


LLAMA3 = rope("llama3", 64, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
LINEAR = rope("linear", factor=4.0)
LOCAL = rope("default", rope_theta=50.0)
# Each is also exported with an adapter, merged and alone.
FAMILIES = {
    "llama": tiny("llama", head_dim=24, attention_bias=True, mlp_bias=True, **LLAMA3),
    "mistral": tiny("mistral", sliding_window=len(IDS), **LINEAR),
    "qwen2": tiny("qwen2", tie_word_embeddings=True, **rope("yarn", 256, factor=4.0)),
    "qwen3": tiny("qwen3", head_dim=24),
    "gpt2": GPT2,
    "smollm3": tiny("smollm3", num_hidden_layers=5),
    "phi3": tiny("phi3", **long_rope(6, partial_rotary_factor=0.75)),
    "gemma3": tiny("gemma3_text", **GEMMA, query_pre_attn_scalar=9, final_logit_softcapping=3.0)
    | rope_by_layer(LOCAL, LINEAR),
    "gemma4": tiny("gemma4_text", **GEMMA4, use_double_wide_mlp=True),
    "qwen3.5": tiny("qwen3_5_text", **QWEN35),
}
VARIANTS = {
    "yarn's own gain": tiny("llama", **rope("yarn", 256, factor=4.0, attention_factor=1.5)),
    "longrope": tiny("llama", **long_rope(8)),
    "dynamic": tiny("qwen3", **rope("dynamic", factor=2.0)),
    "gemma3, no window": tiny("gemma3_text", **GEMMA) | {"layer_types": [FULL] * 4},
    "gemma4, keys as values": tiny("gemma4_text", **GEMMA4, final_logit_softcapping=3.0)
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0},
}
# With the words that the refusal must have.
REFUSED = [
    ("`beta_fast`", tiny("llama", **rope("yarn", 256, factor=4.0, beta_fast=16.0))),
    ('"llama3"', tiny("qwen2", **LLAMA3)),
    ("`head_dim`", tiny("qwen2", head_dim=24)),
    ("q_proj.bias", tiny("qwen3", attention_bias=True)),
    ("`activation_function`", GPT2 | {"activation_function": "relu"}),
    ("`no_rope_layers`", tiny("smollm3", no_rope_layer_interval=2)),
    ("`layer_types`", FAMILIES["gemma3"] | {"layer_types": [SLIDING, FULL, FULL, FULL]}),
    ("sliding layers", FAMILIES["gemma3"] | rope_by_layer(LINEAR, LINEAR)),
    ("`num_kv_shared_layers`", FAMILIES["gemma4"] | {"layer_types": [FULL, SLIDING] + [FULL] * 2}),
    ("`linear_value_head_dim`", FAMILIES["qwen3.5"] | {"linear_value_head_dim": 8}),
]


def new_path(name):
    return Path(tempfile.mkdtemp(dir=WORK)) / name


def run_export(model, flags, out=None):
    out = out or new_path("model.gguf")
    command = [GRADMESH, "export", "--model", model, "--out", out, *flags]
    command += [] if "--format" in flags else ["--format", "gguf"]
    return out, subprocess.run(command, check=False, capture_output=True, text=True)


def export(model, *flags):
    """The file, and the notes."""
    out, done = run_export(model, flags)
    assert done.returncode == 0, done.stderr
    assert list(out.parent.iterdir()) == [out]
    return out, done.stderr


def check_refused(words, model, *flags):
    out, done = run_export(model, flags)
    assert done.returncode != 0 and words in done.stderr, (words, done.stderr)
    assert not list(out.parent.iterdir())


def entry(file, key):
    return gguf.GGUFReader(file).fields[key].contents()


@torch.no_grad()
def save_model(config, auto_class=AutoModelForCausalLM):
    torch.manual_seed(0)
    model = auto_class.from_config(AutoConfig.for_model(**config)).eval()
    # Large weights make positions matter, and a bias of 0 or a norm of 1 would hide its absence.
    for name, tensor in model.state_dict().items():
        tensor.add_(torch.randn_like(tensor) * 0.1)
        if name.endswith(("A_log", "dt_bias")):
            tensor.uniform_(-3, -0.5)
    folder = new_path("model")
    model.save_pretrained(folder)
    return model, folder


@torch.no_grad()
def save_adapter(model, **settings):
    """Layers differ in rank and in scale, which a LoRA file has only one key for."""
    patterns = {"rank_pattern": {"down_proj": 5}, "alpha_pattern": {"o_proj": 1, "c_fc": 2}}
    is_gpt2 = model.config.model_type == "gpt2"
    defaults = {"target_modules": "all-linear", "exclude_modules": ["per_layer_model_projection"]}
    config = LoraConfig(r=3, lora_alpha=6, fan_in_fan_out=is_gpt2, **patterns | defaults | settings)
    adapted = get_peft_model(model, config).eval()
    for name, tensor in adapted.named_parameters():
        if "lora_B" in name or "trainable_tokens" in name:
            tensor.normal_(std=0.1)
    folder = new_path("adapter")
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted, folder


@torch.no_grad()
def check_logits(name, model, file, adapter=None, tolerance=None):
    expected = model(torch.tensor([IDS])).logits[0]
    found = torch.tensor(libllama.ask(LLAMA_CPP, file, ids=IDS, adapter=adapter)["logits"])
    error = float((found - expected).abs().max() / expected.abs().max())
    print(f"{name}: logits within {error:.1e}")
    assert error < (
        tolerance or TOLERANCES.get(model.config.get_text_config().model_type, USUAL_TOLERANCE)
    )


def check_families():
    for name, config in (FAMILIES | VARIANTS).items():
        model, folder = save_model(config)
        base, notes = export(folder, "--type", "f32")
        check_logits(name, model, base)
        if name == "mistral":
            assert "`sliding_window`" in notes and entry(base, "llama.context_length") == len(IDS)
        if name in FAMILIES:
            adapted, adapter = save_adapter(model)
            merged, _ = export(folder, "--adapter", adapter, "--type", "f32")
            check_logits(f"{name}, merged", adapted, merged)
            alone, _ = export(folder, "--adapter", adapter, "--format", "gguf-lora")
            check_logits(f"{name}, --lora", adapted, base, alone)
    for words, config in REFUSED:
        check_refused(words, save_model(config)[1])


def check_what_an_adapter_cannot_hold():
    model, folder = save_model(FAMILIES["qwen2"])
    adapted, adapter = save_adapter(model, trainable_token_indices=IDS[:2])
    check_refused("token rows", folder, "--adapter", adapter, "--format", "gguf-lora")
    check_logits("token rows", adapted, export(folder, "--adapter", adapter, "--type", "f32")[0])

    model, folder = save_model(FAMILIES["gemma4"])
    _, adapter = save_adapter(model, exclude_modules=None)
    check_refused("per_layer_model_proj", folder, "--adapter", adapter, "--format", "gguf-lora")


def check_other_sources():
    """A config that leaves much to the defaults, multimodal folders, and a GGUF as the base."""
    old_keys = {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "sliding_window_pattern": 3}
    config = tiny("gemma3_text", num_hidden_layers=4, head_dim=24, sliding_window=7, **old_keys)
    model, folder = save_model(config)
    (folder / "config.json").write_text(json.dumps(config))
    check_logits("gemma3, in transformers 4's keys", model, export(folder, "--type", "f32")[0])

    tower = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
    tower |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8}
    qwen_tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    for model_type, name, vision in [
        ("gemma3", "gemma3", tower),
        ("qwen3_5", "qwen3.5", qwen_tower),
    ]:
        config = {"model_type": model_type, "text_config": FAMILIES[name], "vision_config": vision}
        model, folder = save_model(config, AutoModelForImageTextToText)
        check_logits(f"{name}, multimodal", model, export(folder, "--type", "f32")[0])

    for name in ["llama", "phi3", "gemma4", "qwen3.5"]:
        model, folder = save_model(FAMILIES[name])
        base, _ = export(folder, "--type", "f32")
        adapted, adapter = save_adapter(model)
        merged, _ = export(base, "--adapter", adapter, "--type", "f32")
        check_logits(f"{name}, merged into a GGUF", adapted, merged)


def check_types():
    """The MLP's last matrix has rows of 40 values, which are not whole blocks."""
    model, folder = save_model(tiny("llama", intermediate_size=40))
    exact = gguf.GGUFReader(export(folder, "--type", "f32")[0]).tensors
    for flags, kind, tolerance in [
        ([], "BF16", 0.05),
        (["--type", "q8_0"], "Q8_0", 0.1),
        (["--type", "q4_0"], "Q4_0", 0.7),
    ]:
        file, notes = export(folder, *flags)
        assert ("blk.1.ffn_down.weight" in notes) == (kind != "BF16"), notes
        for tensor, wide in zip(gguf.GGUFReader(file).tensors, exact, strict=True):
            expected = "F32" if wide.data.ndim == 1 else "BF16" if "down" in wide.name else kind
            expected = "Q8_0" if (wide.name, kind) == ("output.weight", "Q4_0") else expected
            assert tensor.tensor_type.name == expected, tensor.name
            blocks = gguf.quantize(np.array(wide.data), tensor.tensor_type)
            assert tensor.data.tobytes() == blocks.tobytes(), tensor.name
        check_logits(f"{kind}, with the gguf package's bytes", model, file, tolerance=tolerance)


def check_mistakes():
    model, folder = save_model(FAMILIES["qwen3"])
    check_refused("add --format gguf", folder, "--format", "hf", "--type", "q8_0")
    check_refused("would be a folder", folder, "--format", "hf")
    check_refused("--adapter", folder, "--format", "gguf-lora")
    file, _ = export(folder)
    before = file.read_bytes()
    for out, words in [(file, "already exists"), (file.parent, "is a folder")]:
        _, done = run_export(folder, ["--type", "q4_0"], out)
        assert words in done.stderr and file.read_bytes() == before, done.stderr
    model.lm_head.weight.data[200, 3] = float("nan")
    model.save_pretrained(folder)
    check_refused("`output.weight` is not finite", folder, "--type", "q8_0")


def check_ids(name, file, tokenizer, texts):
    found = libllama.ask(LLAMA_CPP, file, texts=texts)
    for text, ids, pieces in zip(texts, found["tokens"], found["pieces"], strict=True):
        expected = tokenizer.encode(text)
        assert ids == expected.ids, (
            name,
            text,
            list(map(tokenizer.id_to_token, ids)),
            expected.tokens,
        )
        assert pieces.lstrip() == tokenizer.decode(ids).lstrip(), (name, pieces)
    print(f"{name}: the same {sum(map(len, found['tokens']))} token ids")
    return found


def save_with_tokenizer(tokenizer, ends=("</s>",), **keys):
    ids = {"bos_token_id": None, "pad_token_id": None}
    ids["eos_token_id"] = [tokenizer.token_to_id(token) for token in ends]
    sizes = {"vocab_size": tokenizer.get_vocab_size() + 3, "hidden_size": 8, "head_dim": 2}
    _, folder = save_model(keys.pop("config", tiny("llama")) | sizes | ids)
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=ends[0], **keys)
    wrapped.save_pretrained(folder)
    return folder


def check_tokenizers():
    for name, (tokenizer, texts) in styles.recognised().items():
        keys = {"chat_template": styles.TEMPLATE} if "chat" in name else {}
        if name == "gemma4":
            keys["config"] = FAMILIES["gemma4"] | {"hidden_size_per_layer_input": 0}
        file, _ = export(save_with_tokenizer(tokenizer, **keys))
        check_ids(name, file, tokenizer, texts)
        if name in styles.BYTE_LEVEL:
            assert entry(file, "tokenizer.ggml.pre") == name
    for words, tokenizer in styles.unknown():
        check_refused(words, save_with_tokenizer(tokenizer))
    for name in ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]:
        folder = snapshot_download(name, allow_patterns="tokenizer.json")
        tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
        file, _ = export(save_with_tokenizer(tokenizer, ["<|endoftext|>"]))
        check_ids(name, file, tokenizer, [*styles.TEXTS, "a<|endoftext|> b<|im_end|>\n"])

    file, _ = export(save_model(tiny("llama", eos_token_id=None))[1])
    found = libllama.ask(LLAMA_CPP, file, texts=styles.TEXTS)
    assert found["tokens"] == [list(text.encode()) for text in styles.TEXTS]
    assert found["pieces"] == styles.TEXTS and found["ends"] == [0xFF]


def check_templates_and_ends():
    tokenizer = styles.byte_level("gpt-2")
    templates = {"default": styles.TEMPLATE, "tool use": "{{ tools }}"}
    ends = ["</s>", "<|im_end|>", "<stop>"]
    file, _ = export(save_with_tokenizer(tokenizer, ends, chat_template=templates))
    expected = sorted(map(tokenizer.token_to_id, [*ends, "<done>"]))
    assert libllama.ask(LLAMA_CPP, file)["ends"] == expected
    assert entry(file, "tokenizer.chat_template") == styles.TEMPLATE
    assert entry(file, "tokenizer.chat_template.tool_use") == "{{ tools }}"
    check_refused("`<turn>`", save_with_tokenizer(tokenizer, [*ends, "<done>", "<turn>"]))

    folder = save_with_tokenizer(tokenizer)
    _, adapter = save_adapter(AutoModelForCausalLM.from_pretrained(folder))
    (adapter / "chat_template.jinja").write_text(styles.TEMPLATE)
    _, notes = export(folder, "--adapter", adapter, "--format", "gguf-lora")
    assert "--chat-template-file" in notes and '"<done>"' in notes, notes
    assert (
        entry(export(folder, "--adapter", adapter)[0], "tokenizer.chat_template") == styles.TEMPLATE
    )


if __name__ == "__main__":
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    warnings.filterwarnings("ignore", module="peft")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as WORK:
        check_families()
        check_what_an_adapter_cannot_hold()
        check_other_sources()
        check_types()
        check_mistakes()
        check_tokenizers()
        check_templates_and_ends()
