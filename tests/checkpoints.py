"""Tiny safetensors folders, and the tensors that their GGUF should hold."""

import json
import struct

import numpy as np

from conformance.vocabulary import tokenizer_metadata

WIDTH, HEADS, KV_HEADS, HEAD_WIDTH, HIDDEN, EXPERTS, LAYERS = 256, 4, 2, 64, 96, 4, 2
TOKENS, VOCABULARY = 300, 304


def write_safetensors(path, tensors):
    header, data = {"__metadata__": {"format": "pt"}}, bytearray()
    for name, values in tensors.items():
        stored = (values.view("<u4") >> 16).astype("<u2").tobytes()
        extent = [len(data), len(data) + len(stored)]
        header[name] = {"dtype": "BF16", "shape": values.shape, "data_offsets": extent}
        data += stored
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def paired(rows):
    """Row 2i + t of each head is the checkpoint's row t * D/2 + i."""
    half = HEAD_WIDTH // 2
    heads = range(0, len(rows), HEAD_WIDTH)
    return rows[[head + t * half + i for head in heads for i in range(half) for t in (0, 1)]]


class Checkpoint:
    """`stored` is by checkpoint name and `expected` by GGUF name. All values are exact in bf16."""

    def __init__(self, kind):
        self.kind, self.stored, self.expected = kind, {}, {}
        self.random = np.random.default_rng(1)
        self.config = {
            "model_type": kind,
            "hidden_size": WIDTH,
            "intermediate_size": HIDDEN,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "num_hidden_layers": LAYERS,
            "vocab_size": VOCABULARY,
            "max_position_embeddings": 512,
            "rms_norm_eps": 1e-5,
            "tie_word_embeddings": kind == "granitemoe",
        }
        self.copy("model.embed_tokens.weight", "token_embd.weight", VOCABULARY, WIDTH)
        for layer in range(LAYERS):
            self.attention(f"model.layers.{layer}.", f"blk.{layer}.")
            self.feed_forward(f"model.layers.{layer}.", f"blk.{layer}.")
        self.copy("model.norm.weight", "output_norm.weight", WIDTH)
        if kind != "granitemoe":
            self.copy("lm_head.weight", "output.weight", VOCABULARY, WIDTH)

    def draw(self, name, *shape):
        values = self.random.normal(len(shape) == 1, 0.05, shape).astype("<f4")
        self.stored[name] = (values.view("<u4") & 0xFFFF0000).view("<f4")
        return self.stored[name]

    def copy(self, source, target, *shape, change=np.asarray):
        self.expected[target] = change(self.draw(source, *shape))

    def attention(self, layer, block):
        rotary = np.asarray if self.kind == "qwen3_moe" else paired
        self.copy(f"{layer}input_layernorm.weight", f"{block}attn_norm.weight", WIDTH)
        for role, heads in (("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS)):
            source, target = f"{layer}self_attn.{role}", f"{block}attn_{role}"
            rows, change = heads * HEAD_WIDTH, np.asarray if role == "v" else rotary
            self.copy(f"{source}_proj.weight", f"{target}.weight", rows, WIDTH, change=change)
            if self.kind == "llama":
                self.copy(f"{source}_proj.bias", f"{target}.bias", rows, change=change)
            if self.kind == "qwen3_moe" and role != "v":
                self.copy(f"{source}_norm.weight", f"{target}_norm.weight", HEAD_WIDTH)
        self.copy(f"{layer}self_attn.o_proj.weight", f"{block}attn_output.weight", WIDTH, WIDTH)

    def feed_forward(self, layer, block):
        self.copy(f"{layer}post_attention_layernorm.weight", f"{block}ffn_norm.weight", WIDTH)
        shapes = {"gate": (HIDDEN, WIDTH), "up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)}
        if self.kind == "llama":
            for role, shape in shapes.items():
                self.copy(f"{layer}mlp.{role}_proj.weight", f"{block}ffn_{role}.weight", *shape)
            return
        self.config["num_experts_per_tok"] = 2
        if self.kind == "qwen3_moe":
            self.config |= {"num_experts": EXPERTS, "moe_intermediate_size": HIDDEN}
            moe, router, names = f"{layer}mlp", "gate", ("gate_proj", "up_proj", "down_proj")
        else:
            self.config["num_local_experts"] = EXPERTS
            moe, names = f"{layer}block_sparse_moe", ("w1", "w3", "w2")
            router = "gate" if self.kind == "mixtral" else "router.layer"
        self.copy(f"{moe}.{router}.weight", f"{block}ffn_gate_inp.weight", EXPERTS, WIDTH)
        if self.kind == "granitemoe":
            fused = self.draw(f"{moe}.input_linear.weight", EXPERTS, 2 * HIDDEN, WIDTH)
            down = self.draw(f"{moe}.output_linear.weight", EXPERTS, WIDTH, HIDDEN)
            banks = [fused[:, :HIDDEN], fused[:, HIDDEN:], down]
        else:
            banks = [
                [self.draw(f"{moe}.experts.{e}.{name}.weight", *shape) for e in range(EXPERTS)]
                for name, shape in zip(names, shapes.values(), strict=True)
            ]
        for role, bank in zip(shapes, banks, strict=True):
            self.expected[f"{block}ffn_{role}_exps.weight"] = np.array(bank)

    def write(self, folder, shards=1):
        """Tensors are dealt out in turn, so that a layer's experts lie in several shards."""
        folder.mkdir(exist_ok=True)
        keys = tokenizer_metadata(TOKENS)
        tokens = keys["tokenizer.ggml.tokens"]
        files = {
            "config.json": self.config,
            "tokenizer_config.json": {"eos_token": tokens[-1], "chat_template": "{{ 1 }}"},
            "tokenizer.json": {
                "model": {
                    "vocab": {token: index for index, token in enumerate(tokens[:-1])},
                    "merges": [merge.split(" ") for merge in keys["tokenizer.ggml.merges"]],
                },
                "added_tokens": [{"id": TOKENS - 1, "content": tokens[-1], "special": True}],
                "pre_tokenizer": {"type": "ByteLevel"},
            },
        }
        names = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
        file_of = {tensor: names[n % shards] for n, tensor in enumerate(self.stored)}
        for name in names:
            held = {key: value for key, value in self.stored.items() if file_of[key] == name}
            write_safetensors(folder / (name if shards > 1 else "model.safetensors"), held)
        if shards > 1:
            files["model.safetensors.index.json"] = {"weight_map": file_of}
        for name, contents in files.items():
            (folder / name).write_text(json.dumps(contents))
        return folder
