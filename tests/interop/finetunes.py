"""transformers, PEFT and TensorBoard read what a fine-tune writes, and agree with its numbers.

Usage: python tests/interop/finetunes.py target/debug
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from peft import PeftModel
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


def run(*words):
    return subprocess.run([GRADMESH, *map(str, words)], check=True, stdout=subprocess.PIPE).stdout


def character_tokenizer():
    letters = ["<s>", "</s>", *map(chr, range(10, 127))]
    rules = Tokenizer(models.BPE({own: at for at, own in enumerate(letters)}, []))
    rules.pre_tokenizer, rules.decoder = pre_tokenizers.Digits(), decoders.Fuse()
    rules.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=rules, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


@torch.no_grad()
def mean_loss(model, samples):
    losses = []
    for own in samples:
        ids, learnt = torch.tensor(own["ids"]), torch.tensor(own["is_target"][1:])
        logits = model(input_ids=ids[None, :-1]).logits[0]
        losses += torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")[learnt]
    return torch.stack(losses).mean().item()


def check(family, scratch):
    base, out, data = scratch / family, scratch / f"{family}-run", scratch / "chats.jsonl"
    shutil.copytree(REFERENCE / family, base, ignore=shutil.ignore_patterns("expected.*"))
    tokenizer = character_tokenizer()
    tokenizer.save_pretrained(base)
    data.write_text("".join(json.dumps({"messages": own}) + "\n" for own in MESSAGES))
    inputs = ["--model", base, "--data", data]
    samples = list(map(json.loads, run("data", "preview", *inputs, "--json").splitlines()))
    expected = [tokenizer.apply_chat_template(own, return_dict=False) for own in MESSAGES]
    assert [own["ids"] for own in samples] == expected, family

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
        found = [
            (own.step, round(own.value / rows[own.step - 1][key], 5)) for own in events.Scalars(tag)
        ]
        assert found == [(step, 1) for step in range(1, 7)], (family, found)
    print(f"{family}: the same tokens, the same loss by PEFT and merged, and readable events")


if __name__ == "__main__":
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        for name in ["biased", "mistral", "qwen2", "qwen3", "gpt2"]:
            check(name, Path(folder))
