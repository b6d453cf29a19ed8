"""Any back end's tokenizer as files that transformers reads, with no download."""

import json
import re
import string
from pathlib import Path
from typing import Any

from open_clip.tokenizer import HFTokenizer, SimpleTokenizer

from clipft.errors import require
from clipft.exporting.exported_model import ConversionError

_SPECIAL_NAMES = {"<start_of_text>": "<|startoftext|>", "<end_of_text>": "<|endoftext|>"}


def write_tokenizer(tokenizer: Any, folder: Path, length: int, *, with_mask: bool) -> Any:
    """Returns the transformers tokenizer. `with_mask` is false for SigLIP, which attends to padding."""
    library = require("transformers", "transformers", "Writing the tokenizer")
    options = {
        "model_max_length": length,
        "model_input_names": ["input_ids", *["attention_mask"] * with_mask],
    }
    if isinstance(tokenizer, SimpleTokenizer):
        _write_vocabulary(tokenizer, folder)
        tokenizer = library.CLIPTokenizer.from_pretrained(folder)
    elif isinstance(tokenizer, HFTokenizer):
        tokenizer = _with_cleaning(tokenizer, library)
    elif not isinstance(tokenizer, library.PreTrainedTokenizerBase):
        raise ConversionError(f"its {type(tokenizer).__name__} has no files that transformers reads")
    tokenizer.init_kwargs.update(options)
    vars(tokenizer).update(options)
    tokenizer.save_pretrained(folder)
    return tokenizer


def _write_vocabulary(tokenizer: SimpleTokenizer, folder: Path) -> None:
    vocabulary = {_SPECIAL_NAMES.get(token, token): number for token, number in tokenizer.encoder.items()}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    merges = (" ".join(pair) for pair in sorted(tokenizer.bpe_ranks, key=tokenizer.bpe_ranks.get))
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]), encoding="utf-8")


def _with_cleaning(wrapper: HFTokenizer, library: Any) -> Any:
    """open_clip cleans text in Python before it tokenizes; here that must be part of the tokenizer."""
    from tokenizers import Regex, Tokenizer, normalizers

    inner, cleaned = wrapper.tokenizer, wrapper.clean_fn("A_b.")
    if cleaned == "A_b." or not hasattr(inner, "backend_tokenizer"):
        return inner
    core = Tokenizer.from_str(inner.backend_tokenizer.to_str())
    steps = [
        *[normalizers.Lowercase()] * cleaned.islower(),
        *[normalizers.Replace("_", " ")] * ("_" not in cleaned),
        *[normalizers.Replace(Regex(f"[{re.escape(string.punctuation)}]"), "")] * ("." not in cleaned),
        normalizers.Replace(Regex(r"\s+"), " "),
        normalizers.Strip(),
    ]
    core.normalizer = normalizers.Sequence(steps + ([core.normalizer] if core.normalizer else []))
    # Use the generic class, because a specific one would rebuild its own normalizer when loaded.
    return library.PreTrainedTokenizerFast(tokenizer_object=core, **inner.special_tokens_map)
