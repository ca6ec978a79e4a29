"""Trains small models with TRL's `DPOTrainer`, and writes the results that the tests compare with.

Run it from any folder, with torch, transformers, peft and trl installed. Beside itself it writes:

- dpo/adapter/: a new PEFT adapter for the model `tied`, with trainable tokens;
- dpo/expected.json: the pairs, whose tokens are their bytes, and each step's figures.
"""

import json
import math
import tempfile
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.trainer_callback import PrinterCallback
from trl import DPOConfig, DPOTrainer

HERE = Path(__file__).resolve().parent
STEPS, WARMUP, BATCH = 5, 2, 3
RATE, DECAY, CLIP, BETA = 2e-3, 0.1, 1.0, 0.3
# The full stop is the end token.
PAIRS = [
    {"prompt": "A ring has", "chosen": " no end.", "rejected": " corners."},
    {"prompt": "Rank 0", "chosen": " writes the files.", "rejected": " naps."},
    {"prompt": "2+2=", "chosen": "4.", "rejected": "22, or so."},
    {"prompt": "A shard is", "chosen": " a box.", "rejected": " a bat."},
    {"prompt": "Why?", "chosen": " To save memory.", "rejected": "."},
]
# Our name for each of TRL's figures.
FIGURES = {
    "loss": "loss",
    "grad_norm": "grad_norm",
    "chosen_reward": "rewards/chosen",
    "rejected_reward": "rewards/rejected",
    "reward_margin": "rewards/margins",
    "reward_accuracy": "rewards/accuracies",
}


def rate_factor(steps_taken: int) -> float:
    if steps_taken < WARMUP:
        return (steps_taken + 1) / WARMUP
    turned = math.pi * (steps_taken - WARMUP) / (STEPS - WARMUP - 1)
    return 0.1 + 0.9 * (1 + math.cos(turned)) / 2


def train(
    model: Any, tokenizer: Any, pairs: list[dict[str, Any]], row_rate_factor: float = 1.0
) -> list[dict[str, float]]:
    """Each step's figures, with gradmesh's optimizer, schedule and unshuffled order."""
    trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
    rows = [trained.pop(name) for name in list(trained) if "trainable_tokens" in name]
    groups = [
        {"params": [param for param in trained.values() if param.ndim > 1], "weight_decay": DECAY},
        {"params": [param for param in trained.values() if param.ndim == 1], "weight_decay": 0.0},
        {"params": rows, "lr": RATE * row_rate_factor, "weight_decay": DECAY / row_rate_factor},
    ]
    optimizer = torch.optim.AdamW(groups, lr=RATE, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate_factor)
    in_order = [pairs[index % len(pairs)] for index in range(STEPS * BATCH)]
    with tempfile.TemporaryDirectory() as folder:
        config = DPOConfig(
            output_dir=folder,
            beta=BETA,
            max_steps=STEPS,
            per_device_train_batch_size=BATCH,
            max_grad_norm=CLIP,
            train_sampling_strategy="sequential",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
        )
        trainer = DPOTrainer(
            model,
            args=config,
            train_dataset=Dataset.from_list(in_order),
            processing_class=tokenizer,
            optimizers=(optimizer, schedule),
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    steps = trainer.state.log_history[:STEPS]
    return [{ours: step[theirs] for ours, theirs in FIGURES.items()} for step in steps]


def byte_tokenizer() -> PreTrainedTokenizerFast:
    rules = Tokenizer(models.BPE({chr(byte): byte for byte in range(127)}, []))
    return PreTrainedTokenizerFast(tokenizer_object=rules, eos_token=".", pad_token=".")


def train_adapter() -> list[dict[str, float]]:
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(HERE / "tied")
    # Out of order, on both ranks of a cut vocabulary, and with the padding token.
    tokens = [ord(letter) for letter in "s. ab"]
    rows_rms = base.get_input_embeddings().weight[tokens].square().mean().sqrt().item()
    config = LoraConfig(r=2, target_modules="all-linear", trainable_token_indices=tokens)
    model = get_peft_model(base, config)
    adapter = HERE / "dpo" / "adapter"
    model.peft_config["default"].base_model_name_or_path = "tied"
    model.save_pretrained(adapter, save_embedding_layers=False)
    (adapter / "README.md").unlink()
    # TRL reads the output layer's bias, which PEFT's wrapper does not pass on.
    base.lm_head.bias = None
    return train(model, byte_tokenizer(), PAIRS, row_rate_factor=round(rows_rms / 0.02))


if __name__ == "__main__":
    expected: dict[str, Any] = {"pairs": PAIRS, "lora": train_adapter()}
    for name in ["biased", "tied"]:
        whole = AutoModelForCausalLM.from_pretrained(HERE / name)
        expected[name] = train(whole, byte_tokenizer(), PAIRS)
    (HERE / "dpo" / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
