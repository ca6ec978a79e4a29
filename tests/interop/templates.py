"""Checks the targets that gradmesh finds with each chat template that TRL ships.

    python tests/interop/templates.py target/debug

The text must be that of transformers. The targets of a template with `{% generation %}` blocks must
be those blocks. Any other template is held to the blocks of its `_training` twin, or to ones that
are worked out below, less what the assistant does not generate: its header, and what follows its
end marker. A refusal passes only if transformers fails too, or if the template drops a tool call
or splits a turn.
"""

import json
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from jinja2 import TemplateError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
MARKER = re.compile(r"<\|?[A-Za-z_/▁｜]+\|?>")
# What some twins' blocks have before the assistant's first token.
HEADERS = ["<｜Assistant｜>", "<｜tool▁outputs▁end｜>", "<|start|>assistant"]
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}}
FUNCTION = {"name": "tide", "description": "Gives the tide", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]


def user(text):
    return {"role": "user", "content": text}


def answer(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(number, port):
    function = {"name": "tide", "arguments": {"port": port}}
    return {"id": f"call0000{number}", "type": "function", "function": function}


def result(number, text):
    return {"role": "tool", "name": "tide", "tool_call_id": f"call0000{number}", "content": text}


# The assistant says every word that starts with SAY, and only reads those that start with READ.
SYSTEM = {"role": "system", "content": "READsystem"}
ASK, CALL = user("READ1"), answer("", tool_calls=[call(1, "SAYport")])
CONVERSATIONS = {
    "plain": [ASK, answer("SAY1")],
    "system": [SYSTEM, ASK, answer("SAY1 and\n\nSAY2")],
    "turns": [ASK, answer("SAY1"), user("READ2"), answer("SAY2"), user("READ3"), answer("SAY3")],
    "greeting": [SYSTEM, answer("SAY1"), ASK, answer("SAY2")],
    "first greeting": [answer("SAY1"), ASK, answer("SAY2")],
    "last question": [ASK, answer("SAY1"), user("READ2")],
    "reasoning": [ASK, answer("SAY1", reasoning_content="SAYthought")],
    "reasoning turns": [
        *[ASK, answer("SAY1", reasoning_content="SAYfirst")],
        *[user("READ2"), answer("SAY2", reasoning_content="SAYsecond")],
    ],
    "think tags": [
        *[ASK, answer("<think>\nSAYfirst\n</think>\n\nSAY1")],
        *[user("READ2"), answer("<think>\nSAYsecond\n</think>\n\nSAY2")],
    ],
    "tool call": [ASK, CALL],
    "tool result": [ASK, CALL, result(1, "READresult"), answer("SAY1")],
    "tool and text": [ASK, {**CALL, "content": "SAY1"}, result(1, "READresult"), answer("SAY2")],
    "tool and reasoning": [
        *[ASK, {**CALL, "reasoning_content": "SAYthought"}, result(1, "READresult")],
        *[answer("", tool_calls=[call(2, "SAYother")]), result(2, "READother"), answer("SAY1")],
    ],
    "two tools": [
        *[ASK, answer("", tool_calls=[call(1, "SAYport"), call(2, "SAYother")])],
        *[result(1, "READresult"), result(2, "READother"), answer("SAY1")],
        *[user("READ2"), answer("SAY2")],
    ],
}


def render(source, messages, tools, has_prompt=False):
    """The text that transformers gives, and its blocks. None if it fails."""
    if "message['content'][0]" in source or "selectattr('type', 'equalto', 'text')" in source:
        messages = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages]
    has_blocks = "endgeneration" in source
    try:
        texts, blocks = render_jinja_template(
            [messages],
            tools=tools,
            chat_template=source,
            return_assistant_tokens_mask=has_blocks,
            add_generation_prompt=has_prompt,
            strftime_now=lambda form: form.replace("%Y-%m-%d", "2024-07-26").replace(
                "%d %b %Y", "26 Jul 2024"
            ),
            **SPECIAL,
        )
    except (TemplateError, TypeError):
        return None
    return texts[0], blocks[0] if has_blocks else []


def write_model(folder, source):
    """A model whose tokens are bytes, and the markers that `source` has."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: id for id, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    markers = {*SPECIAL.values(), "<|assistant|>", *MARKER.findall(source)}
    tokenizer.add_special_tokens(sorted(markers))
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"model_type": "llama", "vocab_size": 400, "hidden_size": 8, "num_attention_heads": 2}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps(SPECIAL))
    (folder / "chat_template.jinja").write_text(source)
    return tokenizer


def preview(binary, folder, tokenizer, record):
    """The text, the ranges of its targets and the warnings. A refusal has no text."""
    (folder / "data.jsonl").write_text(json.dumps(record))
    flags = ["--model", folder, "--data", folder / "data.jsonl", "--seq-len", "9999", "--json"]
    command = [binary, "data", "preview", *flags]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode in (0, 2), run.stderr
    if run.returncode:
        return None, [], run.stderr
    sample = json.loads(run.stdout)
    ids, mask = sample["ids"], [False, *sample["is_target"], False]
    edges = [at for at in range(len(ids) + 1) if mask[at] != mask[at + 1]]
    offsets = [len(tokenizer.decode(ids[:at], skip_special_tokens=False)) for at in edges]
    text = tokenizer.decode(ids, skip_special_tokens=False)
    return text, list(zip(offsets[::2], offsets[1::2], strict=True)), run.stderr


def joined(blocks):
    whole = []
    for start, end in blocks:
        # Nothing comes before the first token to predict it from.
        start = max(start, 1)
        if whole and whole[-1][1] == start:
            whole[-1] = (whole[-1][0], end)
        elif start < end:
            whole.append((start, end))
    return whole


def generated(block):
    """What the assistant generates of a twin's `block`."""
    for header in HEADERS:
        block = block.removeprefix(header)
    return block.removesuffix("\n</s>").strip()


def check(name, source, messages, tools, found):
    """Returns what the targets were held to."""
    text, targets, said = found
    expected = render(source, messages, tools)
    if text is None:
        drops_call = expected and "SAYport" not in expected[0] and "not write the tool call" in said
        # Gemma 4 writes a turn's text after the results of its calls.
        splits_turn = "gemma" in name and messages[1].get("tool_calls") and messages[1]["content"]
        assert expected is None or drops_call or (splits_turn and "cannot be told" in said), said
        return "refused"
    if expected is not None:
        assert text == expected[0], f"{text!r} is not {expected[0]!r}"
    learnt = [text[start:end] for start, end in targets]
    for word in re.findall(r"(?:SAY|READ)\w+", json.dumps(messages)):
        assert word in text or "leaves out" in said, f"{word} vanished unsaid"
        is_learnt = any(word in part for part in learnt)
        assert is_learnt == (word in text and word.startswith("SAY")), f"{word} in {learnt}"
    assert "changes a part" not in said, said
    if "endgeneration" in source and expected is not None:
        assert targets == joined(expected[1]), f"{learnt} are not the blocks {expected[1]}"
        return "own blocks"

    twin = TEMPLATES / f"{name}_training.jinja"
    twin = render(twin.read_text(), messages, tools) if twin.exists() else None
    # GLM's twin adds a marker that the original does not write after the last turn.
    if twin and twin[0] in (text, text + "<|user|>", text + "<|observation|>"):
        blocks = [generated(text[start:end]) for start, end in joined(twin[1])]
        # Gemma 4 stops after its calls at this marker, which its twin leaves out.
        learnt = [part.removesuffix("<|tool_response>") for part in learnt]
        assert [part.strip() for part in learnt] == blocks, f"{learnt} are not {blocks}"
        return "twin's blocks"

    indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    assert len(targets) == len(indices), learnt
    for (start, end), index in zip(targets, indices, strict=True):
        prompt = render(source, messages[:index], tools, has_prompt=True)
        if prompt is not None and ASK in messages[:index]:
            header = re.sub(r"<think>\s*(</think>\s*)?$", "", prompt[0])[-12:]
            assert text[:start].endswith(header), f"{text[:start]!r} has no header {header!r}"
        is_last_of_glm = name == "glm4moe" and end == len(text)
        assert text[:end].endswith(">") or is_last_of_glm, f"{text[start:end]!r} has no end"
        assert not re.match(r"\s*(user|tool|ipython)", text[end:]), f"{learnt} go too far"
    return "prompt and marker"


def main():
    binary, counts, failures = Path(sys.argv[1]) / "gradmesh", {}, []
    paths = sorted(TEMPLATES.glob("*.jinja"))
    for path in paths:
        source = path.read_text()
        with tempfile.TemporaryDirectory() as folder:
            tokenizer = write_model(Path(folder), source)
            for kind, messages in CONVERSATIONS.items():
                tools = TOOLS if "tool" in kind else None
                record = {"messages": messages, "tools": tools}
                found = preview(binary, Path(folder), tokenizer, record)
                try:
                    outcome = check(path.stem, source, messages, tools, found)
                except AssertionError as error:
                    failures.append(f"{path.stem}, {kind}: {error}")
                    continue
                counts[outcome] = counts.get(outcome, 0) + 1
    assert not failures, "\n".join(failures)
    assert counts["twin's blocks"] > 100, counts
    print(f"{len(paths)} templates, {len(CONVERSATIONS)} conversations each: {counts}")


if __name__ == "__main__":
    main()
