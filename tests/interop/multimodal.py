"""gradmesh trains the text model of a multimodal folder as PyTorch does, and transformers and PEFT
load what it writes, towers and all.

Usage: python tests/interop/multimodal.py target/debug [MODEL_TYPE...]
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from finetunes import GRADMESH, MESSAGES, character_tokenizer, mean_loss, run
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.utils import logging

TEXT = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 127,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
LAYER_TYPES = ["sliding_attention", "full_attention"]
GEMMA = TEXT | {"sliding_window": 4, "layer_types": LAYER_TYPES, "final_logit_softcapping": 2.0}
GEMMA4 = GEMMA | {
    "num_hidden_layers": 4,
    "layer_types": LAYER_TYPES * 2,
    "global_head_dim": 16,
    "num_kv_shared_layers": 2,
}
QWEN = TEXT | {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = TOWER | {"intermediate_size": 16, "patch_size": 4}
CONFIGS = {
    "mistral3": {
        "text_config": TEXT,
        "vision_config": VISION | {"image_size": 8, "head_dim": 8},
        "image_token_index": 126,
        "tie_word_embeddings": False,
    },
    "gemma3": {
        "text_config": GEMMA,
        "vision_config": VISION | {"image_size": 8},
        "mm_tokens_per_image": 4,
    },
    "gemma4": {
        "text_config": GEMMA4
        | {"vocab_size_per_layer_input": 128, "hidden_size_per_layer_input": 8},
        "vision_config": VISION
        | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
        "audio_config": TOWER | {"output_proj_dims": 16, "subsampling_conv_channels": [8, 4]},
    },
    "gemma4_unified": {
        "text_config": GEMMA4,
        "vision_config": {"mm_embed_dim": 16, "mm_posemb_size": 8, "output_proj_dims": 16}
        | {"patch_size": 2},
    },
    "qwen3_5": {
        "text_config": QWEN,
        "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        | {"out_hidden_size": 32, "num_position_embeddings": 4, "patch_size": 2},
    },
}
# Tensors that releases hold and that transformers does not load.
UNUSED = {
    "gemma4": "model.language_model.layers.3.self_attn.k_proj.weight",
    "qwen3_5": "mtp.fc.weight",
}
PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json"]
STEPS, RATE = 3, 0.002
# With the usual epsilon, Adam turns the rounding of a gradient near zero into a whole step.
EPSILON, WEIGHT_TOLERANCE = 1e-3, 5e-5
TRAINING = f"--steps {STEPS} --lr {RATE} --schedule constant --warmup 0".split()
TRAINING += f"--adam-eps {EPSILON} --weight-decay 0 --clip 0 --batch-size 2 --device cpu".split()


def read_json(path):
    return json.loads(path.read_text())


def is_text(name):
    return ("language_model" in name or "lm_head" in name) and name not in UNUSED.values()


def load(folder, auto_class=AutoModelForImageTextToText):
    settings = {"dtype": "float32", "output_loading_info": True}
    # PEFT goes by the config's tie, which this Mistral's weights contradict.
    if read_json(folder / "config.json")["model_type"] == "mistral3":
        settings["tie_word_embeddings"] = False
    model, report = auto_class.from_pretrained(folder, **settings)
    assert not any(report.values()), (folder, report)
    return model


def write_release(kind, folder):
    """As releases are: bf16 towers, and a config that leaves out what has a default."""
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(kind, **CONFIGS[kind]))
    for name, param in model.named_parameters():
        # Larger token rows would get a larger learning rate than PyTorch gives them.
        if "embed_tokens" not in name:
            param.data += 0.1 * torch.randn_like(param)
    model.save_pretrained(folder)
    character_tokenizer().save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    if kind in UNUSED:
        tensors[UNUSED[kind]] = torch.randn(3, 5)
    tensors = {name: t if is_text(name) else t.bfloat16() for name, t in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = read_json(folder / "config.json") | {"text_config": CONFIGS[kind]["text_config"]}
    del config["tie_word_embeddings"]
    (folder / "config.json").write_text(json.dumps(config))
    for name in PROCESSOR_FILES:
        (folder / name).write_text(json.dumps({"file": name}))


def train_in_pytorch(model, samples):
    optimizer, losses = torch.optim.Adam(model.parameters(), RATE, (0.9, 0.95), EPSILON), []
    for _ in range(STEPS):
        each = []
        for sample in samples:
            ids, learnt = torch.tensor(sample["ids"]), torch.tensor(sample["is_target"][1:])
            logits = model(input_ids=ids[None, :-1]).logits[0]
            each.append(
                torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")[learnt]
            )
        loss = torch.cat(each).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def assert_losses(out, expected):
    rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    torch.testing.assert_close([row["loss"] for row in rows], expected, rtol=2e-5, atol=0)


def assert_is_like_base(export, base):
    """The same class, tensor names and processor files, and bit-equal weights outside the text."""
    found, original = (load_file(folder / "model.safetensors") for folder in [export, base])
    assert found.keys() == original.keys(), found.keys() ^ original.keys()
    for name in (name for name in original if not is_text(name)):
        assert found[name].dtype == torch.bfloat16, name
        assert torch.equal(found[name].view(torch.int16), original[name].view(torch.int16)), name
    for name in PROCESSOR_FILES:
        assert (export / name).read_bytes() == (base / name).read_bytes(), name
    configs = [read_json(folder / "config.json") for folder in [export, base]]
    for key in configs[1].keys() - {"text_config", "dtype", "transformers_version"}:
        assert configs[0][key] == configs[1][key], key


def assert_weights(export, model):
    torch.testing.assert_close(
        load(export).state_dict(), model.state_dict(), rtol=0, atol=WEIGHT_TOLERANCE
    )


def assert_same_weights(folder, other, file="model.safetensors"):
    torch.testing.assert_close(load_file(folder / file), load_file(other / file), rtol=0, atol=0)


def check_full(base, inputs, samples):
    out, flags = base.parent / "full", [*inputs, *TRAINING, "--fsdp", 2, "--checkpoint-every", 1]
    run("train", *flags, "--out", out, "--stop-after", 1)
    run("train", *flags, "--out", out, "--resume")
    model = load(base)
    assert_losses(out, train_in_pytorch(model, samples))
    assert_weights(out / "model", model)
    assert_is_like_base(out / "model", base)
    run("checkpoint", "export", out, "--out", out / "exported")
    assert_is_like_base(out / "exported", base)
    assert_same_weights(out / "exported", out / "model")


def check_new_adapter(base, inputs, samples):
    out, data = base.parent / "lora", inputs[-1]
    flags = ["--lora-rank", 2, "--lr", 0.02, "--steps", STEPS, "--device", "cpu", "--tp", 2]
    run("train", *inputs, *flags, "--eval-data", data, "--checkpoint-every", 1, "--out", out)
    loss = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])["eval_loss"]
    adapted = PeftModel.from_pretrained(load(base), out / "adapter")
    layers = [name for name, _ in adapted.named_modules() if name.endswith("lora_A")]
    assert layers and all("language_model" in name for name in layers), layers
    for model in [adapted, load(out / "model")]:
        assert abs(mean_loss(model.eval(), samples) / loss - 1) < 1e-5
    assert_is_like_base(out / "model", base)
    run("export", "--model", base, "--adapter", out / "adapter", "--out", out / "again")
    run("checkpoint", "export", out, "--merge", "--out", out / "merged")
    run("checkpoint", "export", out, "--out", out / "alone")
    assert_same_weights(out / "again", out / "model")
    assert_same_weights(out / "merged", out / "model")
    assert_same_weights(out / "alone", out / "adapter", "adapter_model.safetensors")


def write_adapter(model, folder, **settings):
    torch.manual_seed(0)
    adapted = get_peft_model(model, LoraConfig(r=2, init_lora_weights=False, **settings))
    adapted.save_pretrained(folder)
    return adapted


def check_pefts_adapter(base, inputs, samples, auto_class=AutoModelForImageTextToText):
    start, out = base.parent / "peft", base.parent / "peft-run"
    targets = r"model\.(language_model\.)?layers\..*\.(q_proj|down_proj)"
    settings = {"target_modules": targets, "trainable_token_indices": [1, 90]}
    adapted = write_adapter(load(base, auto_class), start, **settings)
    run(
        "train",
        *inputs,
        *TRAINING,
        "--adapter",
        start,
        "--no-token-rows",
        "--out",
        out,
        "--overwrite",
    )
    assert_losses(out, train_in_pytorch(adapted, samples))
    loaded = PeftModel.from_pretrained(load(base, auto_class), out / "adapter")
    torch.testing.assert_close(
        loaded.state_dict(), adapted.state_dict(), rtol=0, atol=WEIGHT_TOLERANCE
    )


def stderr_of(*words, status=0):
    result = subprocess.run([GRADMESH, *map(str, words)], check=False, capture_output=True)
    assert result.returncode == status, result
    return result.stderr.decode()


def check_what_is_missing(base, inputs):
    """An adapter on a tower, a base model that has moved, and a folder with no weights."""
    scratch = base.parent
    write_adapter(load(base), scratch / "towers", target_modules=["q_proj"])
    words = ["generate", "--model", base, "--adapter", scratch / "towers", "--prompt", "a"]
    assert "vision_tower" in stderr_of(*words, status=2)

    moved, export = base.rename(scratch / "moved"), ["checkpoint", "export", scratch / "full"]
    assert "--model" in stderr_of(*export, "--out", scratch / "text-alone")
    run(*export, "--model", moved, "--out", scratch / "whole")
    assert_is_like_base(scratch / "whole", moved)
    words = [*export, "--model", scratch / "text-alone", "--out", scratch / "wrong"]
    assert "not those that the run started from" in stderr_of(*words, status=2)

    shutil.copytree(moved, base, ignore=shutil.ignore_patterns("*.safetensors"))
    assert "random weights" in stderr_of("train", *inputs, *TRAINING, "--out", scratch / "random")
    _, report = AutoModelForImageTextToText.from_pretrained(
        scratch / "random" / "model", output_loading_info=True
    )
    assert report["missing_keys"] and not any(map(is_text, report["missing_keys"])), report


def check_text_only(base):
    """A text config with nested names, which is how transformers saves the text of a release."""
    folder, out = base.parent / "text", base.parent / "text-export"
    shutil.copytree(base, folder)
    load(base).config.text_config.save_pretrained(folder)
    run("export", "--model", folder, "--out", out)
    assert_same_weights(out, folder)


def check(kind, scratch):
    base, data = scratch / "base", scratch / "chats.jsonl"
    write_release(kind, base)
    data.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in MESSAGES))
    inputs = ["--model", base, "--data", data]
    samples = list(map(json.loads, run("data", "preview", *inputs, "--json").splitlines()))
    check_full(base, inputs, samples)
    check_new_adapter(base, inputs, samples)
    check_pefts_adapter(base, inputs, samples)
    if kind in UNUSED:
        check_text_only(base)
    if kind == "qwen3_5":
        check_pefts_adapter(base, inputs, samples, AutoModelForCausalLM)
    if kind == "mistral3":
        check_what_is_missing(base, inputs)
    print(f"{kind}: PyTorch's losses, full and LoRA; transformers and PEFT load the exports")


if __name__ == "__main__":
    logging.disable_progress_bar()
    torch.set_num_threads(1)
    for model_type in sys.argv[2:] or CONFIGS:
        with tempfile.TemporaryDirectory() as directory:
            check(model_type, Path(directory))
