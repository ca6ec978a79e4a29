"""`train --objective dpo` gives the figures of TRL's `DPOTrainer`, from the same records.

Usage: python tests/interop/dpo.py target/debug
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from finetunes import REFERENCE, character_tokenizer, run
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from transformers.utils import logging

sys.path.append(str(REFERENCE))
from preferences import BATCH, BETA, CLIP, DECAY, PAIRS, RATE, STEPS, WARMUP, train

Records = list[dict[str, Any]]
Steps = list[dict[str, float]]

# Nothing follows an answer's end token, since TRL would count that as part of the answer.
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message.role + ':' + message.content + eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
FLAGS = (
    f"--objective dpo --dpo-beta {BETA} --steps {STEPS} --warmup {WARMUP} --batch-size {BATCH} "
    f"--lr {RATE} --weight-decay {DECAY} --clip {CLIP} --no-shuffle --device cpu --overwrite"
)
LAYOUTS = ["--nproc 1", "--fsdp 2", "--tp 2"]
TOLERANCE = 2e-4


def turn(role: str, content: str) -> list[dict[str, str]]:
    return [{"role": role, "content": content}]


def record_forms() -> dict[str, Records]:
    conversations = [
        {
            "prompt": turn("user", pair["prompt"]),
            "chosen": turn("assistant", pair["chosen"]),
            "rejected": turn("assistant", pair["rejected"]),
        }
        for pair in PAIRS
    ]
    # An answer inside the prompt is not learnt.
    conversations[2]["prompt"][:0] = turn("user", "Hi") + turn("assistant", "Hm")
    whole = [
        {key: pair["prompt"] + pair[key] for key in ["chosen", "rejected"]}
        for pair in conversations
    ]
    return {"texts": PAIRS, "conversations": conversations, "conversations with no prompt": whole}


def train_with_trl(base: Path, tokenizer: Any, records: Records, adapter: Path | None) -> Steps:
    """With LoRA it first saves the new `adapter`, for gradmesh to start from."""
    torch.manual_seed(0)
    model: Any = AutoModelForCausalLM.from_pretrained(base)
    if adapter:
        model = get_peft_model(model, LoraConfig(r=2, target_modules="all-linear"))
        model.save_pretrained(adapter)
    return train(model, tokenizer, records)


def check_same_figures(metrics: Path, expected: Steps, case: str) -> None:
    rows = [json.loads(line) for line in metrics.read_text().splitlines()]
    rows = [row for row in rows if row["step"] > 0]
    for row, figures in zip(rows, expected, strict=True):
        for key, value in figures.items():
            # At first all rewards are 0, so rounding alone decides which answer wins.
            if (key, row["step"]) != ("reward_accuracy", 1):
                found = row[f"train_{key}" if "reward" in key else key]
                assert abs(found - value) < TOLERANCE * max(1, abs(value)), (case, key, row)


def check(form: str, records: Records, with_lora: bool, scratch: Path) -> None:
    base, data, out = scratch / "base", scratch / "pairs.jsonl", scratch / "run"
    ignored = shutil.ignore_patterns("expected.*")
    shutil.copytree(REFERENCE / "biased", base, ignore=ignored, dirs_exist_ok=True)
    tokenizer = character_tokenizer()
    tokenizer.chat_template, tokenizer.pad_token = TEMPLATE, tokenizer.eos_token
    tokenizer.save_pretrained(base)
    data.write_text("".join(json.dumps(record) + "\n" for record in records))

    adapter = scratch / "adapter" if with_lora else None
    expected = train_with_trl(base, tokenizer, records, adapter)
    assert abs(expected[-1]["loss"] - expected[0]["loss"]) > 10 * TOLERANCE, expected
    case = f"{form}, {'LoRA' if with_lora else 'all weights'}"
    inputs = ["--model", base, "--data", data, *(["--adapter", adapter] if adapter else [])]
    for layout in LAYOUTS:
        run("train", *inputs, *FLAGS.split(), *layout.split(), "--out", out)
        check_same_figures(out / "metrics.jsonl", expected, f"{case}, {layout}")
    print(f"{case}: TRL's losses, norms and rewards with {', '.join(LAYOUTS)}")


if __name__ == "__main__":
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        for name, pairs in record_forms().items():
            for lora in [False, True]:
                check(name, pairs, lora, Path(folder))
