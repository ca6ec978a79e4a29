"""LoRA on a file that `llama-quantize` made has the numbers of PEFT on the same weights, widened by
the `gguf` package. Each family and tokenizer comes back from the file that gradmesh exports.

Usage: python tests/interop/gguf_import.py target/debug LLAMA_CPP_PREFIX [FLAG ...]

With flags, such as `--device wgpu`, it only compares with PEFT, and trains with those flags.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter

import gguf
import gguf_export
import gguf_tokenizers as styles
import torch
from gguf_export import FAMILIES, GRADMESH, IDS, LLAMA_CPP, VARIANTS, export, new_path, tiny
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM
from transformers.utils import logging

GIVEN_FLAGS = " ".join(sys.argv[3:])
STEPS, RATE, ADAM_EPS, TOLERANCE = 3, 0.01, 1e-3, 1e-4
TRAINING = f"--steps {STEPS} --lr {RATE} --schedule constant --warmup 0 --adam-eps {ADAM_EPS}"
TRAINING += " --adam-beta1 0.9 --adam-beta2 0.999 --weight-decay 0 --clip 1 --batch-size 4"
# Together they have more ids than a lookup takes row by row, and each has fewer.
TEXTS = ["Ahoy, matey! Hoist the sail.", "Dead men tell no tales", "Yo ho ho", "Shiver me timbers!"]
SPREAD = "--device cpu --nproc 4 --tp 2"
# Two ranks cut `o_proj` and `down_proj` inside a block, and a row of three Q6_K blocks is padded.
WIDE = tiny("llama", hidden_size=256, intermediate_size=768)
NARROW = tiny("llama", hidden_size=96, intermediate_size=160)
# The model, the type to ask of `llama-quantize`, the types that it gives, and a layout.
QUANTISED = [
    (WIDE | {"tie_word_embeddings": True}, "Q4_K_M", {"Q4_K", "Q6_K"}, SPREAD),
    (WIDE, "Q5_K_M", {"Q5_K", "Q6_K"}, f"{SPREAD} --fsdp 2 --recompute"),
    (NARROW, "Q4_K_M", {"Q5_0", "Q8_0"}, "--device cpu --tp 2 --sequence-parallel"),
    (NARROW, "Q5_K_M", {"Q5_1", "Q8_0"}, "--device cpu --fsdp 3"),
    (NARROW, "Q4_1", {"Q4_1", "Q8_0"}, "--device cpu --micro-batch-size 1"),
]


def attempt(*words):
    return subprocess.run([GRADMESH, *map(str, words)], capture_output=True, text=True, check=False)


def run(*words):
    done = attempt(*words)
    assert done.returncode == 0, (words, done.stderr)
    return done.stdout


def check_refused(words, *command):
    done = attempt(*command)
    assert done.returncode == 2 and words in done.stderr, (words, done.stderr)


def llama_cpp(tool, *words):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    command = [LLAMA_CPP / "bin" / tool, *words]
    done = subprocess.run(command, capture_output=True, env=environment, check=False)
    assert done.returncode == 0, done.stderr[-3000:]


def write_records(records):
    path = new_path("records.jsonl")
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def quantized(folder, kind):
    file = new_path(f"{kind}.gguf")
    llama_cpp("llama-quantize", export(folder, "--type", "f32")[0], file, kind, "1")
    return file


def as_folder(model):
    folder = new_path("folder")
    run("export", "--model", model, "--out", folder)
    return folder


def eval_loss(model, *flags):
    line = run("eval", "--model", model, "--data", DATA, "--device", "cpu", "--json", *flags)
    return json.loads(line)["eval_loss"]


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def assert_close(found, expected, what, tolerance=TOLERANCE):
    assert abs(found - expected) <= tolerance * abs(expected), (what, found, expected)


def widened(folder, file):
    """The Llama of `folder` with the weights of `file`."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    for name, param in model.named_parameters():
        tensor = tensors.pop(names.get_name(name, try_suffixes=[".weight"]))
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if "q_proj" in name or "k_proj" in name:
            values = values.unflatten(0, (-1, model.config.head_dim // 2, 2)).transpose(1, 2)
        param.data.copy_(values.reshape(param.shape))
    assert not tensors, list(tensors)
    return model


def mean_loss(model, samples):
    losses = []
    for sample in samples:
        ids = torch.tensor(sample["ids"])
        logits = model(input_ids=ids[None, :-1]).logits[0]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none"))
    return torch.cat(losses).mean()


def rate_of(name, param):
    """gradmesh trains token rows faster, by their size."""
    size = param.detach().square().mean().sqrt().item() / 0.02
    return RATE * (max(1, round(size)) if "trainable_tokens" in name else 1)


def train_with_peft(base, samples):
    """The folders of the first and the last adapter, and each step's loss and gradient norm."""
    torch.manual_seed(0)
    # Trained rows take their own paths through a lookup and an output layer of blocks.
    tables = ["embed_tokens"] + ([] if base.config.tie_word_embeddings else ["lm_head"])
    rows = {"trainable_token_indices": {table: [ord("o"), 258] for table in tables}}
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **rows)
    model, first, last = get_peft_model(base, config), new_path("first"), new_path("last")
    model.save_pretrained(first, save_embedding_layers=False)
    params = {name: param for name, param in model.named_parameters() if param.requires_grad}
    groups = [{"params": [param], "lr": rate_of(name, param)} for name, param in params.items()]
    optimizer, steps = torch.optim.AdamW(groups, eps=ADAM_EPS, weight_decay=0), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = mean_loss(model, samples)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(params.values(), 1)
        optimizer.step()
        steps.append({"loss": loss.item(), "grad_norm": norm.item()})
    model.save_pretrained(last, save_embedding_layers=False)
    return first, last, steps


def check_against_peft(config, kind, types, layout):
    _, folder = gguf_export.save_model(config)
    file = quantized(folder, kind)
    found = Counter(tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors)
    assert set(found) == types | {"F32"}, found
    inputs = ["--model", file, "--data", DATA]
    preview = run("data", "preview", *inputs, "--json", "--first", len(TEXTS))
    samples = list(map(json.loads, preview.splitlines()))
    first, last, steps = train_with_peft(widened(folder, file), samples)
    expected = load_file(last / "adapter_model.safetensors")

    for flags in [GIVEN_FLAGS] if GIVEN_FLAGS else ["--device cpu", layout]:
        out = new_path("run")
        command = ["train", *inputs, "--adapter", first, "--out", out]
        command += [*TRAINING.split(), *flags.split()]
        assert "14 of 14 linear layers in" in run(*command, "--stop-after", 1)
        run(*command, "--resume")
        for row, step in zip(metrics(out), steps, strict=True):
            for key, value in step.items():
                assert_close(row[key], value, (kind, flags, key))
        adapter = load_file(out / "adapter/adapter_model.safetensors")
        assert adapter.keys() == expected.keys()
        error = max((adapter[name] - expected[name]).abs().max() for name in expected)
        assert error < 0.01 * RATE, (kind, flags, error)
        print(f"{kind} as {dict(found)}, {flags}: PEFT's steps, and its adapter within {error:.1e}")

    with torch.no_grad():
        adapted = PeftModel.from_pretrained(widened(folder, file), out / "adapter")
        loss = mean_loss(adapted, samples).item()
        merged = mean_loss(AutoModelForCausalLM.from_pretrained(out / "model"), samples).item()
    assert_close(merged, loss, "the merged model")
    assert_close(eval_loss(file, "--adapter", out / "adapter"), loss, "eval")


def check_blocks_of_family(name, model, folder):
    """Each block comes back to its place, also where ranks read parts of a matrix."""
    file, _ = export(folder, "--type", "q8_0")
    wide = as_folder(file)
    again = AutoModelForCausalLM.from_pretrained(wide).state_dict()
    matrices = {key: tensor for key, tensor in model.state_dict().items() if tensor.ndim == 2}
    for key, expected in matrices.items():
        assert (again[key] - expected).abs().max() <= expected.abs().max() / 100, (name, key)
    assert_close(eval_loss(file, "--nproc", 4, "--tp", 2), eval_loss(wide), f"{name} in q8_0", 1e-5)


@torch.no_grad()
def check_families():
    real_llama3 = gguf_export.LLAMA3["rope_parameters"] | {"original_max_position_embeddings": 8192}
    more = {
        "llama 3.1": tiny("llama", rope_parameters=real_llama3 | {"rope_theta": 5e5}),
        # Each value head of `out_proj` is a whole block, where those of "qwen3.5" are half of one.
        "qwen3.5, wide heads": FAMILIES["qwen3.5"]
        | {"linear_key_head_dim": 32, "linear_value_head_dim": 32},
    }
    ids = torch.tensor([IDS])
    for name, config in (FAMILIES | VARIANTS | more).items():
        model, folder = gguf_export.save_model(config)
        file, _ = export(folder, "--type", "f32")
        assert_close(eval_loss(file), eval_loss(folder), name, 1e-6)
        again, expected = AutoModelForCausalLM.from_pretrained(as_folder(file)), model(ids).logits
        assert (again(ids).logits - expected).abs().max() < TOLERANCE * expected.abs().max(), name
        if name == "llama 3.1":
            assert again.config.rope_parameters == model.config.rope_parameters
        if name not in VARIANTS:
            check_blocks_of_family(name, model, folder)
        print(f"{name}: the folder's loss, and its logits in transformers")


def check_tokenizers():
    for name, (tokenizer, texts) in styles.recognised().items():
        keys = {"chat_template": styles.TEMPLATE} if "chat" in name else {}
        if name == "gemma4":
            keys["config"] = FAMILIES["gemma4"] | {"hidden_size_per_layer_input": 0}
        folder = as_folder(export(gguf_export.save_with_tokenizer(tokenizer, **keys))[0])
        again = Tokenizer.from_file(str(folder / "tokenizer.json"))
        for text in texts:
            ids = tokenizer.encode(text).ids
            assert again.encode(text).ids == ids, (name, text)
            assert again.decode(ids).lstrip() == tokenizer.decode(ids).lstrip(), (name, text)
        if keys.get("chat_template"):
            assert (folder / "chat_template.jinja").read_text() == styles.TEMPLATE
    print(f"{len(styles.recognised())} tokenizers give their own ids again")


def check_other_commands():
    """Each gives on the file what it gives on a folder of the same values."""
    model, folder = gguf_export.save_model(WIDE)
    file = quantized(folder, "Q4_K_M")
    wide = new_path("widened")
    widened(folder, file).save_pretrained(wide)
    pairs = write_records({"prompt": "Ho", "chosen": text, "rejected": "no"} for text in TEXTS)
    for flags in [
        ["--data", pairs, "--objective", "dpo", "--lora-rank", 2, "--tp", 2],
        ["--data", pairs, "--objective", "dpo"],
        ["--data", DATA],
    ]:
        runs = []
        for source in [file, wide]:
            runs.append(new_path("run"))
            common = ["--steps", 2, "--lr", 1e-4, "--device", "cpu", "--out", runs[-1]]
            run("train", "--model", source, *flags, *common)
        for found, expected in zip(*map(metrics, runs), strict=True):
            assert_close(found["grad_norm"], expected["grad_norm"], flags, 1e-3)
    prompt = ["--prompt", "Ahoy", "--max-tokens", 8, "--temperature", 0, "--device", "cpu"]
    assert run("generate", "--model", file, *prompt) == run("generate", "--model", wide, *prompt)

    plan = ["plan", "--lora-rank", 2, "--batch-size", 1, "--seq-len", 1, "--json", "--model"]
    held = [json.loads(run(*plan, source))["peak_bytes"] for source in [file, wide]]
    saved = (wide / "model.safetensors").stat().st_size - file.stat().st_size
    assert_close(held[1] - held[0], saved, "the plan", 0.1)

    stem = new_path("part")
    llama_cpp("llama-gguf-split", "--split", "--split-max-tensors", "8", file, stem)
    parts = sorted(stem.parent.iterdir())
    assert len(parts) == 3 and eval_loss(parts[0]) == eval_loss(file)
    check_refused("-00001-of-00003.gguf", "generate", *prompt, "--model", parts[1])
    parts[2].unlink()
    check_refused(parts[2].name, "generate", *prompt, "--model", parts[0])
    check_refused("Q3_K", "generate", *prompt, "--model", quantized(folder, "Q3_K_M"))
    _, adapter = gguf_export.save_adapter(model)
    alone, _ = export(folder, "--adapter", adapter, "--format", "gguf-lora")
    check_refused("LoRA adapter", "generate", *prompt, "--model", alone)
    twice = ["--adapter", adapter, "--quantize", "q8_0", "--model", file]
    check_refused("--quantize", "generate", *prompt, *twice)
    print("DPO, a full fine-tune, generate, the plan and a split file agree with the folder")


if __name__ == "__main__":
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as gguf_export.WORK:
        DATA = write_records({"text": text} for text in TEXTS)
        for case in QUANTISED:
            check_against_peft(*case)
        if not GIVEN_FLAGS:
            check_families()
            check_tokenizers()
            check_other_commands()
