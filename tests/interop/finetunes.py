"""transformers, PEFT and TensorBoard read what a fine-tune writes, and agree with its numbers.
gradmesh goes on from the adapters that PEFT writes.

Usage: python tests/interop/finetunes.py target/debug
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.utils import logging

REFERENCE = Path(__file__).resolve().parents[1] / "reference"
GRADMESH = Path(sys.argv[1]).resolve() / "gradmesh"
# It adds the start token itself, and leans on what Python's Jinja does with white space and JSON.
TEMPLATE = """{{ bos_token }}
{%- set seen = namespace(turns=0) %}
{% for message in messages %}
    {% set seen.turns = seen.turns + 1 %}
    {% if message.role.startswith('sys') %}
{{ {'a': [1, message.content]} | tojson }}
        {% continue %}
    {% endif %}
{{ seen.turns }}{{ message['role'][:1] | upper }}:{{ message.content.strip() + eos_token }}
{% endfor %}
"""
CHATS = [
    [("system", "<"), ("user", " a"), ("assistant", "bc ")],
    [("user", "d"), ("assistant", "e"), ("user", "f"), ("assistant", "ghi")],
]
MESSAGES = [[{"role": role, "content": text} for role, text in chat] for chat in CHATS]
FAMILIES = "biased mistral qwen2 qwen3 gpt2 smollm3 phi3 gemma3 gemma4 qwen3.5".split()
# A family, the dtype of the adapter's file, and its settings.
ADAPTERS = [
    ("biased", torch.float32, {}),
    ("qwen3", torch.bfloat16, {"target_modules": "all-linear", "exclude_modules": ["o_proj"]}),
    ("mistral", torch.float16, {"target_modules": r".*\.(?!k_)\w+_proj", "use_rslora": True}),
    ("biased", torch.float32, {"layers_to_transform": [1], "lora_dropout": 0.2}),
    ("qwen2", torch.float32, {"rank_pattern": {"v_proj": 5}, "alpha_pattern": {r"0\..*q_proj": 1}}),
    ("gpt2", torch.float32, {"target_modules": ["c_attn", "mlp.c_proj"], "fan_in_fan_out": True}),
    ("phi3", torch.float32, {"target_modules": "all-linear"}),
    ("gemma4", torch.float32, {"target_modules": "all-linear", "trainable_token_indices": [90]}),
    ("qwen3.5", torch.float32, {"target_modules": "all-linear"}),
    ("qwen3", torch.float32, {"trainable_token_indices": [91, 1, 90]}),
    ("biased", torch.float32, {"trainable_token_indices": [1]}),
    ("biased", torch.bfloat16, {"trainable_token_indices": {"embed_tokens": [0], "lm_head": [1]}}),
    ("gpt2", torch.float32, {"trainable_token_indices": [1, 90], "fan_in_fan_out": True}),
]
UNSUPPORTED = {"use_dora": True, "init_lora_weights": "olora", "modules_to_save": ["norm"]}


def run(*words):
    return subprocess.run([GRADMESH, *map(str, words)], check=True, stdout=subprocess.PIPE).stdout


def character_tokenizer():
    letters = ["<s>", "</s>", *map(chr, range(10, 127))]
    rules = Tokenizer(models.BPE({letter: at for at, letter in enumerate(letters)}, []))
    rules.pre_tokenizer, rules.decoder = pre_tokenizers.Digits(), decoders.Fuse()
    rules.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=rules, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


@torch.no_grad()
def mean_loss(model, samples):
    losses = []
    for sample in samples:
        ids, learnt = torch.tensor(sample["ids"]), torch.tensor(sample["is_target"][1:])
        logits = model(input_ids=ids[None, :-1]).logits[0]
        losses += torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")[learnt]
    return torch.stack(losses).mean().item()


def check(family, scratch):
    base, out, data = scratch / family, scratch / f"{family}-run", scratch / "chats.jsonl"
    shutil.copytree(REFERENCE / family, base, ignore=shutil.ignore_patterns("expected.*"))
    tokenizer = character_tokenizer()
    tokenizer.save_pretrained(base)
    data.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in MESSAGES))
    inputs = ["--model", base, "--data", data]
    samples = list(map(json.loads, run("data", "preview", *inputs, "--json").splitlines()))
    expected = [tokenizer.apply_chat_template(chat, return_dict=False) for chat in MESSAGES]
    assert [sample["ids"] for sample in samples] == expected, family

    flags = "--lora-rank 2 --lr 0.02 --steps 6 --device cpu --tp 2 --fsdp 2".split()
    flags += ["--eval-data", data, "--eval-every", 1, "--out", out]
    run("train", *inputs, *flags, "--stop-after", 3)
    run("train", *inputs, *flags, "--resume")
    rows = list(map(json.loads, (out / "metrics.jsonl").read_text().splitlines()))
    assert rows[-1]["eval_loss"] < 0.99 * rows[0]["eval_loss"], family
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), out / "adapter")
    for model in [adapted, AutoModelForCausalLM.from_pretrained(out / "model")]:
        assert abs(mean_loss(model.eval(), samples) / rows[-1]["eval_loss"] - 1) < 1e-5, family

    events = EventAccumulator(str(out)).Reload()
    for tag, key in [("train/loss", "loss"), ("eval/loss", "eval_loss")]:
        expected = {row["step"]: row[key] for row in rows}
        if key == "eval_loss":
            expected = {0: rows[0]["initial_eval_loss"]} | expected
        found = [
            (event.step, round(event.value / expected[event.step], 5))
            for event in events.Scalars(tag)
        ]
        assert found == [(step, 1) for step in expected], (family, found)
    print(f"{family}: the same tokens, the same loss by PEFT and merged, and readable events")


def write_adapter(base, folder, dtype, settings):
    """One of PEFT's, whose product is not zero and whose token rows have moved."""
    torch.manual_seed(0)
    config = LoraConfig(**{"r": 3, "lora_alpha": 5, "init_lora_weights": False} | settings)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    for name, param in model.named_parameters():
        if "trainable_tokens" in name:
            param.data += torch.randn_like(param)
    model.to(dtype).save_pretrained(folder)


def check_going_on(family, dtype, settings, scratch):
    base, start, out = scratch / family, scratch / "peft", scratch / "peft-run"
    write_adapter(base, start, dtype, settings)
    data = scratch / "chats.jsonl"
    inputs = ["--model", base, "--data", data, "--adapter", start]
    samples = list(map(json.loads, run("data", "preview", *inputs, "--json").splitlines()))
    flags = ["--steps", 2, "--device", "cpu", "--tp", 2, "--eval-data", data, "--out", out]
    losses = []
    # At a rate of 0 the run has PEFT's adapter, and after that one of its own.
    for rate, adapter in [(0, start), (0.02, out / "adapter")]:
        run("train", *inputs, *flags, "--lr", rate, "--overwrite")
        losses.append(json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])["eval_loss"])
        adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)
        for model in [adapted, AutoModelForCausalLM.from_pretrained(out / "model")]:
            assert abs(mean_loss(model.eval(), samples) / losses[-1] - 1) < 1e-5, settings
    assert losses[1] < losses[0], settings
    print(f"{family}: goes on from PEFT's adapter with {settings}, and PEFT loads the result")


def check_refusals(scratch):
    base, adapter = scratch / "biased", scratch / "unsupported"
    for key, value in UNSUPPORTED.items():
        write_adapter(base, adapter, torch.float32, {key: value})
        words = [GRADMESH, "generate", "--model", base, "--adapter", adapter, "--prompt", "a"]
        refusal = subprocess.run(words, check=False, capture_output=True, text=True)
        assert refusal.returncode == 2 and f"`{key}`" in refusal.stderr, refusal
    print(f"refused by name: {', '.join(UNSUPPORTED)}")


def check_bf16_export(scratch):
    base, out = scratch / "biased", scratch / "bf16-run"
    flags = ["--steps", 1, "--lr", 0, "--device", "cpu", "--export-dtype", "bf16", "--out", out]
    run("train", "--model", base, "--data", scratch / "chats.jsonl", *flags)
    exported = AutoModelForCausalLM.from_pretrained(out / "model", dtype="auto").state_dict()
    for name, weight in AutoModelForCausalLM.from_pretrained(base).state_dict().items():
        assert exported[name].dtype == torch.bfloat16, name
        assert torch.equal(exported[name], weight.bfloat16()), name
    print("an export in bf16 loads as bf16, rounded as PyTorch rounds")


if __name__ == "__main__":
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        for name in FAMILIES:
            check(name, Path(folder))
        for adapter in ADAPTERS:
            check_going_on(*adapter, Path(folder))
        check_refusals(Path(folder))
        check_bf16_export(Path(folder))
