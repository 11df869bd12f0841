"""Tokenizers as JSON, which every release of the tokenizers library reads. Its classes that build them differ."""

import json

_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTES = [chr(code) for code in (*_VISIBLE, *range(0x100, 0x100 + 256 - len(_VISIBLE)))]
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}


def write_bpe(folder, symbols, merges, special, **steps):
    """Writes tokenizer.json. The ids go to `symbols`, then to what `merges` make, then to the `special` tokens."""
    vocab = {piece: index for index, piece in enumerate([*symbols, *map("".join, merges)])}
    flags = {"special": True, "normalized": False, "single_word": False, "lstrip": False, "rstrip": False}
    added = [{"id": index, "content": token, **flags} for index, token in enumerate(special, len(vocab))]
    model = {"type": "BPE", "vocab": vocab, "merges": merges}
    document = {"version": "1.0", "added_tokens": added, **steps, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(document))
