"""Asks llama.cpp's library for a GGUF file's logits and token ids.

Each question runs this file in a new process, since llama.cpp aborts on what it does not expect,
and brings its own OpenMP. The structs are those of the version that .ci/run installs.
"""

import ctypes
import json
import subprocess
import sys
from ctypes import POINTER, byref, c_bool, c_char_p, c_float, c_int32, c_size_t, c_void_p
from pathlib import Path

GGML_TYPE_F32 = 0
FLASH_ATTENTION_OFF = 0


def ask(prefix, model, *, ids=None, adapter=None, texts=()):
    """The `logits` for `ids`, the `tokens` and `pieces` of each of the `texts`, and the `ends`."""
    question = [str(prefix), str(model), ids, adapter and str(adapter), list(texts)]
    command, request = [sys.executable, __file__], json.dumps(question)
    done = subprocess.run(command, input=request, check=False, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


def fields(kind, names):
    return [(name, kind) for name in names.split()]


class ModelParams(ctypes.Structure):
    _fields_ = [
        *fields(c_void_p, "devices tensor_buft_overrides"),
        *fields(c_int32, "n_gpu_layers split_mode main_gpu"),
        *fields(c_void_p, "tensor_split progress_callback progress_user_data kv_overrides"),
        ("flags", c_bool * 8),
    ]


class ContextParams(ctypes.Structure):
    _fields_ = [
        *fields(c_int32, "n_ctx n_batch n_ubatch n_seq_max n_rs_seq n_threads n_threads_batch"),
        *fields(c_int32, "ctx_type rope_scaling_type pooling_type attention_type flash_attn_type"),
        ("rope_settings", c_float * 8),
        *fields(c_void_p, "cb_eval cb_eval_user_data"),
        *fields(c_int32, "type_k type_v"),
        *fields(c_void_p, "abort_callback abort_callback_data"),
        *fields(c_bool, "embeddings offload_kqv no_perf op_offload swa_full kv_unified"),
        *fields(c_void_p, "samplers n_samplers"),
    ]


class Batch(ctypes.Structure):
    _fields_ = [("n_tokens", c_int32), *fields(c_void_p, "token embd pos n_seq_id seq_id logits")]


class Model:
    def __init__(self, prefix, path):
        self.library = ctypes.CDLL(str(Path(prefix) / "lib/libllama.so"))
        self.call("backend_init", None)
        params = self.call("model_default_params", ModelParams)
        params.n_gpu_layers = 0
        self.model = self.handle("model_load_from_file", c_char_p(path.encode()), params)
        self.vocab = self.handle("model_get_vocab", self.model)
        self.size = self.call("vocab_n_tokens", c_int32, self.vocab)

    def call(self, name, result, *arguments):
        function = getattr(self.library, f"llama_{name}")
        function.restype = result
        return function(*arguments)

    def handle(self, name, *arguments):
        address = self.call(name, c_void_p, *arguments)
        assert address, f"llama_{name} failed"
        return c_void_p(address)

    def logits(self, ids, adapter):
        params = self.call("context_default_params", ContextParams)
        params.n_ctx = params.n_batch = params.n_ubatch = 256
        params.n_threads = params.n_threads_batch = 1
        params.type_k = params.type_v = GGML_TYPE_F32
        params.flash_attn_type, params.op_offload = FLASH_ATTENTION_OFF, False
        context = self.handle("init_from_model", self.model, params)
        if adapter:
            lora = self.handle("adapter_lora_init", self.model, c_char_p(adapter.encode()))
            scale = c_float(1)
            self.call("set_adapters_lora", c_int32, context, byref(lora), c_size_t(1), byref(scale))
        tokens, wanted = (c_int32 * len(ids))(*ids), (c_bool * len(ids))(*[True] * len(ids))
        batch = Batch(len(ids), ctypes.addressof(tokens), logits=ctypes.addressof(wanted))
        assert self.call("decode", c_int32, context, batch) == 0
        values = self.call("get_logits", POINTER(c_float), context)
        return [values[row * self.size : (row + 1) * self.size] for row in range(len(ids))]

    def tokens(self, text):
        """With the start token, and with special tokens parsed."""
        data = text.encode()
        ids = (c_int32 * (4 * len(data) + 8))()
        count = self.call("tokenize", c_int32, self.vocab, data, len(data), ids, len(ids), 1, 1)
        return ids[:count]

    def pieces(self, ids):
        """What a generator would print for `ids`."""
        data, piece = b"", ctypes.create_string_buffer(1024)
        for token in ids:
            count = self.call("token_to_piece", c_int32, self.vocab, token, piece, len(piece), 0, 0)
            data += piece.raw[:count]
        return data.decode(errors="replace")

    def ends(self):
        return [at for at in range(self.size) if self.call("vocab_is_eog", c_bool, self.vocab, at)]


def answer(prefix, path, ids, adapter, texts):
    model = Model(prefix, path)
    tokens = [model.tokens(text) for text in texts]
    return {
        "logits": ids and model.logits(ids, adapter),
        "tokens": tokens,
        "pieces": [model.pieces(ids) for ids in tokens],
        "ends": model.ends(),
    }


if __name__ == "__main__":
    json.dump(answer(*json.load(sys.stdin)), sys.stdout)
