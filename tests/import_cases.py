"""Tokenizers as checkpoints have them. `oracle/tokenizer_references.py` asks transformers for
their ids."""

import json

from checkpoints import TOKENS, Checkpoint
from conformance.vocabulary import tokenizer_metadata

TEXTS = [
    "ab a",
    " ab  a ",
    "<s>ab<x> ab <x>a",
    "a \n <x> \t b<x>  <x></s> a",
    "<x>ab   12  3",
    "e\u0301 abc AbC's",
    "a<y>b<z> c",
]
MARK = "▁"
REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": MARK}
PREPEND = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": MARK}, REPLACE]}
BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}


def metaspace(scheme, split=False):
    return {"type": "Metaspace", "replacement": MARK, "prepend_scheme": scheme, "split": split}


def before_bytes(step):
    return {"type": "Sequence", "pretokenizers": [step, BYTES]}


def template(*items):
    def piece(item):
        return {"Sequence" if item == "A" else "SpecialToken": {"id": item, "type_id": 0}}

    ids = {"<s>": 0, "</s>": 1}
    return {
        "type": "TemplateProcessing",
        "single": list(map(piece, items)),
        "pair": [piece("A")],
        "special_tokens": {
            text: {"id": text, "ids": [ids[text]], "tokens": [text]} for text in ids
        },
    }


def files(sentencepiece=False, x=None, model=None, settings=None, more=None, **stages):
    """A tokenizer's files by name. `x` holds flags of the token `<x>`, and `more` other files."""
    if sentencepiece:
        space, alphabet = MARK, [*(f"<0x{byte:02X}>" for byte in range(256)), MARK, *"abc"]
    else:
        space, alphabet = "Ġ", tokenizer_metadata(TOKENS)["tokenizer.ggml.tokens"][:256]
    # No merge joins "ab" and "c", although they spell a token.
    merges = [["a", "b"], [space, space], [space, "ab"], [space, "a"], ["b", "c"], ["a", "bc"]]
    tokens = ["<s>", "</s>", "<x>", "<y>", *alphabet, *map("".join, merges)]
    added = [{"id": n, "content": tokens[n], "special": n < 2} | FLAGS for n in range(3)]
    added[2] |= x or {}
    bpe = {"type": "BPE", "byte_fallback": sentencepiece, "merges": merges}
    tokenizer = {
        "version": "1.0",
        "added_tokens": added,
        "pre_tokenizer": None if sentencepiece else BYTES,
        "model": bpe | {"vocab": {text: n for n, text in enumerate(tokens)}} | (model or {}),
    }
    roles = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"}
    return {
        "tokenizer.json": tokenizer | stages,
        "tokenizer_config.json": roles | (settings or {}),
    } | (more or {})


def write(folder, contents):
    Checkpoint("llama").write(folder)
    for name, value in contents.items():
        (folder / name).write_text(json.dumps(value))
    return folder


def llama(**settings):
    return files(
        True, normalizer=PREPEND, settings={"tokenizer_class": "LlamaTokenizer"} | settings
    )


HONOURED = {
    "bytes": files(),
    "nfc": files(normalizer={"type": "Sequence", "normalizers": [{"type": "NFC"}]}),
    "digits": files(pre_tokenizer=before_bytes({"type": "Digits", "individual_digits": True})),
    "lstrip": files(x={"lstrip": True}),
    "rstrip": files(x={"rstrip": True}),
    "opener": files(post_processor=template("<s>", "A")),
    "other_opener": files(post_processor=template("</s>", "A")),
    "idle_add_bos": files(settings={"add_bos_token": True}, post_processor=BYTES),
    "named": files(settings={"pad_token": "<y>", "additional_special_tokens": ["<z>"]}),
    "mapped": files(more={"special_tokens_map.json": {"pad_token": FLAGS | {"content": "<y>"}}}),
    "decoder": files(
        settings={"added_tokens_decoder": {"2": FLAGS | {"content": "<x>", "rstrip": True}}}
    ),
    "prepend": files(True, normalizer=PREPEND),
    "replace": files(True, normalizer=REPLACE),
    "always": files(True, pre_tokenizer=metaspace("always")),
    "first": files(True, pre_tokenizer=metaspace("first")),
    "never": files(True, pre_tokenizer=metaspace("never")),
    "stripped": files(True, {"lstrip": True, "rstrip": True}, pre_tokenizer=metaspace("always")),
    "llama": llama(),
    "llama_legacy": llama(legacy=True),
    "llama_unspaced": llama(add_prefix_space=False),
}

REFUSED = {
    "add_prefix_space = true": files(pre_tokenizer=BYTES | {"add_prefix_space": True}),
    "add_prefix_space =": files(
        settings={"tokenizer_class": "GPT2TokenizerFast", "add_prefix_space": True}
    ),
    "individual_digits": files(
        pre_tokenizer=before_bytes({"type": "Digits", "individual_digits": False})
    ),
    "Lowercase": files(normalizer={"type": "Lowercase"}),
    "NFKC": files(True, normalizer={"type": "NFKC"}, pre_tokenizer=metaspace("first")),
    "Replace": files(normalizer=REPLACE),
    "Whitespace": files(pre_tokenizer=before_bytes({"type": "Whitespace"})),
    "behavior": files(pre_tokenizer=before_bytes({"type": "Split", "behavior": "Removed"})),
    "split = true": files(True, pre_tokenizer=metaspace("first", split=True)),
    "single_word": files(x={"single_word": True}),
    "normalized": files(True, {"normalized": True}, normalizer=PREPEND),
    "ignore_merges": files(model={"ignore_merges": True}),
    "dropout": files(model={"dropout": 0.1}),
    "end_of_word_suffix": files(model={"end_of_word_suffix": "</w>"}),
    "post_processor": files(post_processor=template("<s>", "A", "</s>")),
    "split_special_tokens": files(settings={"split_special_tokens": True}),
    "num_beams": files(more={"generation_config.json": {"num_beams": 4}}),
    "bad_words_ids": files(more={"generation_config.json": {"bad_words_ids": [[5, 6]]}}),
}
