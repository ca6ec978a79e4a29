"""Trains small models with PyTorch, and writes the results that the tests compare with.

Run it from any folder, with torch, transformers and safetensors installed. For each model it
writes, beside itself, a Hugging Face folder with the first weights, and in that:

- expected.json: the flags of the run, each step's loss, norm and rate, and a greedy text;
- expected.safetensors: the last weights, and the first model's logits for the prompt.
"""

import json
import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

HERE = Path(__file__).resolve().parent
STEPS, WARMUP, BATCH, LENGTH = 6, 2, 5, 13
RATE, DECAY, CLIP = 2e-3, 1.0, 0.8
PROMPT, NEW_TOKENS = "A ring has no", 24
COMMON: dict[str, Any] = {"bos_token_id": None, "eos_token_id": None, "num_hidden_layers": 2}
SMALL: dict[str, Any] = {
    "vocab_size": 128,
    "hidden_size": 12,
    "intermediate_size": 10,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
GPT2: dict[str, Any] = {"vocab_size": 129, "n_embd": 12, "n_head": 3, "n_positions": 40}
GEMMA: dict[str, Any] = SMALL | {"head_dim": 4, "sliding_window": 5, "final_logit_softcapping": 2.0}
ALTERNATING = ["sliding_attention", "full_attention"]
MODELS: dict[str, dict[str, Any]] = {
    # Every option that adds arithmetic: biases, scaled rotation, heads wider than their share.
    "biased": {
        "vocab_size": 128,
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "attention_bias": True,
        "mlp_bias": True,
        "max_position_embeddings": 64,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 100.0,
            "factor": 4.0,
            "original_max_position_embeddings": 16,
        },
    },
    # Nothing divides evenly, the output layer is the embedding, and the space is padding.
    "tied": {
        "vocab_size": 127,
        "hidden_size": 18,
        "intermediate_size": 13,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "tie_word_embeddings": True,
        "pad_token_id": 32,
    },
    "mistral": SMALL | {"model_type": "mistral", "sliding_window": 5},
    # Only its second layer has the window.
    "qwen2": SMALL
    | {"model_type": "qwen2", "num_attention_heads": 3}
    | {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "qwen3": SMALL | {"model_type": "qwen3", "head_dim": 4},
    # Its second layer has the window, and no rotation.
    "smollm3": SMALL
    | {"model_type": "smollm3", "pad_token_id": None, "no_rope_layer_interval": 2}
    | {"use_sliding_window": True, "sliding_window": 6},
    # Its greedy text passes the length at which the rotation changes.
    "phi3": SMALL
    | {"model_type": "phi3", "pad_token_id": None, "head_dim": 8, "hidden_size": 24}
    | {"num_attention_heads": 3, "sliding_window": 11, "partial_rotary_factor": 0.5}
    | {"max_position_embeddings": 64, "original_max_position_embeddings": 16}
    | {"rope_scaling": {"type": "longrope", "short_factor": [1, 1.5], "long_factor": [2, 9]}},
    "gemma3": GEMMA
    | {"model_type": "gemma3_text", "query_pre_attn_scalar": 7, "layer_types": ALTERNATING}
    | {"head_dim": 8}
    | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, "rope_theta": 50.0},
    "gemma4": GEMMA
    | {"model_type": "gemma4_text", "num_hidden_layers": 4, "layer_types": 2 * ALTERNATING}
    | {"global_head_dim": 8, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"vocab_size_per_layer_input": 128, "hidden_size_per_layer_input": 10},
    "qwen3.5": SMALL
    | {"model_type": "qwen3_5_text", "head_dim": 8, "num_attention_heads": 3}
    | {"layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 3, "linear_num_value_heads": 6}
    | {"linear_key_head_dim": 6, "linear_value_head_dim": 10},
    "gpt2": GPT2 | {"model_type": "gpt2", "embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0},
}
# The noise on the projections, where more would make the gradients sensitive to rounding.
GENTLE_NOISE = {"phi3": 0.25, "gemma3": 0.25, "gemma4": 0.2, "qwen3.5": 0.25}


def rate_at(step: int) -> float:
    if step <= WARMUP:
        return RATE * step / WARMUP
    turned = math.pi * (step - WARMUP - 1) / (STEPS - WARMUP - 1)
    return RATE / 10 + (RATE - RATE / 10) * (1 + math.cos(turned)) / 2


def train(model: torch.nn.Module) -> list[dict[str, float]]:
    text = list((HERE / "text.txt").read_bytes())
    starts = range(0, len(text) - LENGTH, LENGTH)
    samples = [text[start : start + LENGTH + 1] for start in starts]
    params = list(model.parameters())
    groups = [
        {"params": [param for param in params if param.ndim > 1], "weight_decay": DECAY},
        {"params": [param for param in params if param.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    steps = []
    for done in range(STEPS):
        batch = torch.tensor([samples[(done * BATCH + i) % len(samples)] for i in range(BATCH)])
        logits = model(batch[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(params, CLIP)
        for group in optimizer.param_groups:
            group["lr"] = rate_at(done + 1)
        optimizer.step()
        steps.append({"loss": loss.item(), "grad_norm": norm.item(), "lr": rate_at(done + 1)})
    return steps


@torch.no_grad()
def greedy_text(model: torch.nn.Module) -> str:
    ids = list(PROMPT.encode())
    for _ in range(NEW_TOKENS):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    return bytes(ids).decode()


def write(name: str, settings: dict[str, Any]) -> None:
    torch.manual_seed(0)
    folder = HERE / name
    config = AutoConfig.for_model(**{"model_type": "llama"} | COMMON | settings)
    model: Any = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        # Far from the defaults, so that a skipped bias or a wrong rotation changes the result.
        noise = GENTLE_NOISE.get(name, 0.4)
        for key, param in model.named_parameters():
            param += (noise if "proj" in key or ".c_" in key else 0.2) * torch.randn_like(param)
            if name == "gemma4" and key.endswith("k_norm.weight"):
                param *= 0.3  # as in the releases, since nothing else scales its scores
            if key.endswith("A_log"):
                param.uniform_(-4, -1)  # a slow decay, so that the state matters
        for key, buffer in model.named_buffers():
            if key.endswith("layer_scalar"):
                buffer.uniform_(0.7, 1.3)
        logits = model(torch.tensor([list(PROMPT.encode())])).logits[0]
    model.save_pretrained(folder)
    flags = (
        f"--steps {STEPS} --warmup {WARMUP} --batch-size {BATCH} --seq-len {LENGTH} "
        f"--lr {RATE} --weight-decay {DECAY} --clip {CLIP} --no-shuffle"
    )
    text = greedy_text(model)
    expected = {"flags": flags, "prompt": PROMPT, "text": text, "steps": train(model)}
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    last = {key: param.detach() for key, param in model.named_parameters()}
    last |= {key: value for key, value in model.named_buffers() if key.endswith("layer_scalar")}
    save_file(last | {"logits": logits}, folder / "expected.safetensors")


if __name__ == "__main__":
    for model_name, model_settings in MODELS.items():
        write(model_name, model_settings)
