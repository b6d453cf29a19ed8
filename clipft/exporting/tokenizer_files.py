"""Any back end's tokenizer as files that transformers reads, with no download."""

import copy
import json
import re
import string
from collections.abc import Callable
from pathlib import Path
from typing import Any

from open_clip.tokenizer import HFTokenizer, SimpleTokenizer

from clipft.exporting.exported_model import ConversionError
from clipft.models.backends.transformers.files import import_transformers

TOKENIZER_FILE = "tokenizer.json"
_SPECIAL_NAMES = {"<start_of_text>": "<|startoftext|>", "<end_of_text>": "<|endoftext|>"}


def write_tokenizer(tokenizer: Any, folder: Path, length: int, *, with_mask: bool) -> Any:
    """Returns the transformers tokenizer. `with_mask` is false for SigLIP, which attends to padding."""
    library, tokenizer = import_transformers(), _unwrapped(tokenizer)
    names = ["input_ids", "attention_mask"] if with_mask else ["input_ids"]
    options = {"model_max_length": length, "model_input_names": names}
    if isinstance(tokenizer, SimpleTokenizer):
        _write_vocabulary(tokenizer, folder)
        tokenizer = library.CLIPTokenizer.from_pretrained(folder)
    elif not isinstance(tokenizer, library.PreTrainedTokenizerBase):
        raise ConversionError(f"its {type(tokenizer).__name__} has no files that transformers reads")
    tokenizer.init_kwargs.update(options)
    vars(tokenizer).update(options)
    tokenizer.save_pretrained(folder)
    return tokenizer


def write_standalone_tokenizer(tokenizer: Any, folder: Path, length: int, pad_id: int) -> None:
    """With a `tokenizer.json` that cleans, cuts and pads by itself, unless the tokenizer is Python code."""
    tokenizer = write_tokenizer(_as_fast(_unwrapped(tokenizer)), folder, length, with_mask=False)
    if hasattr(tokenizer, "backend_tokenizer"):
        core = copy.deepcopy(tokenizer.backend_tokenizer)
        core.enable_truncation(length)
        core.enable_padding(length=length, pad_id=pad_id, pad_token=core.id_to_token(pad_id))
        core.save(str(folder / TOKENIZER_FILE), pretty=False)


def _as_fast(tokenizer: Any) -> Any:
    """transformers has SigLIP's tokenizer only as Python code round a SentencePiece model."""
    if type(tokenizer).__name__ != "SiglipTokenizer" or hasattr(tokenizer, "backend_tokenizer"):
        return tokenizer
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

    model, end = ModelProto.FromString(tokenizer.sp_model.serialized_model_proto()), tokenizer.eos_token
    pieces = [(piece.piece, piece.score) for piece in model.pieces]
    core = Tokenizer(models.Unigram(pieces, model.trainer_spec.unk_id, model.trainer_spec.byte_fallback))
    core.normalizer = normalizers.Sequence(
        [
            *_cleaning_steps(tokenizer.canonicalize_text),
            normalizers.Precompiled(model.normalizer_spec.precompiled_charsmap),
            normalizers.Replace(Regex(r"\A +| +\z| (?= )"), ""),
        ]
    )
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    core.post_processor = processors.TemplateProcessing(
        f"$A {end}", special_tokens=[(end, tokenizer.eos_token_id)]
    )
    return import_transformers().PreTrainedTokenizerFast(
        tokenizer_object=core, **tokenizer.special_tokens_map
    )


def _write_vocabulary(tokenizer: SimpleTokenizer, folder: Path) -> None:
    vocabulary = {_SPECIAL_NAMES.get(token, token): number for token, number in tokenizer.encoder.items()}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    merges = (" ".join(pair) for pair in sorted(tokenizer.bpe_ranks, key=tokenizer.bpe_ranks.get))
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]), encoding="utf-8")


def _unwrapped(wrapper: Any) -> Any:
    """open_clip cleans text in Python before it tokenizes; here that must be part of the tokenizer."""
    from tokenizers import normalizers

    if not isinstance(wrapper, HFTokenizer):
        return wrapper
    inner = wrapper.tokenizer
    if wrapper.clean_fn("A_b.") == "A_b." or not hasattr(fast := _as_fast(inner), "backend_tokenizer"):
        return inner
    core = copy.deepcopy(fast.backend_tokenizer)
    core.normalizer = normalizers.Sequence(
        [*_cleaning_steps(wrapper.clean_fn), *filter(None, [core.normalizer])]
    )
    # Use the generic class, because a specific one would rebuild its own normalizer when loaded.
    return import_transformers().PreTrainedTokenizerFast(tokenizer_object=core, **inner.special_tokens_map)


def _cleaning_steps(clean: Callable[[str], str]) -> list[Any]:
    """Normalizers that do what `clean` is seen to do."""
    from tokenizers import Regex, normalizers

    cleaned, steps = clean("A_b."), []
    if cleaned.islower():  # Python gives a word's last sigma its own form
        steps += [normalizers.Replace(Regex(r"(?<=\p{L})Σ(?!\p{L})"), "ς"), normalizers.Lowercase()]
    if " " in cleaned:
        steps.append(normalizers.Replace("_", " "))
    if "." not in cleaned:
        steps.append(normalizers.Replace(Regex(f"[{re.escape(string.punctuation)}]"), ""))
    return [*steps, normalizers.Replace(Regex(r"\s+"), " "), normalizers.Strip()]
