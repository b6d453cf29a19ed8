"""A folder for `SentenceTransformer`: transformers' files, and the list of modules."""

from pathlib import Path

from clipft.errors import require
from clipft.exporting import transformers_format
from clipft.exporting.exported_model import (
    CAPTIONS,
    ConversionError,
    ExportedModel,
    Outputs,
    pictures,
    scale_and_bias,
)
from clipft.models.backends.transformers.files import pillow_processor
from clipft.models.backends.transformers.towers import SIGLIPS
from clipft.util import files

library = require("sentence_transformers", "sentence-transformers", "format=sentence-transformers")

USAGE = """
from sentence_transformers import SentenceTransformer

model = SentenceTransformer(folder)
similarities = model.similarity(model.encode(images), model.encode(texts))
"""
_MODULE = {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.CLIPModel"}


def write(exported: ExportedModel, folder: Path) -> None:
    if exported.source.is_remote:
        raise ConversionError("it needs its own code, whose files transformers' format keeps")
    transformers_format.write(exported, folder)
    files.write_json(folder / "modules.json", [_MODULE])
    is_siglip = files.read_json(folder / "config.json")["model_type"] in SIGLIPS
    # The library pads to the longest caption by default, but SigLIP needs the full length.
    padding = {"padding": "max_length", "max_length": exported.source.preprocessing.context_length}
    settings = {"processing_kwargs": {"text": padding}} if is_siglip else {}
    files.write_json(folder / "sentence_bert_config.json", settings)


def reload(exported: ExportedModel, folder: Path) -> Outputs:
    with transformers_format.without_progress_bars():
        model = library.SentenceTransformer(str(folder), device="cpu", model_kwargs={"use_kernels": False})
    model[0].processor.image_processor = pillow_processor(folder)
    image, text = (
        model.encode(inputs, convert_to_tensor=True, show_progress_bar=False)
        for inputs in (pictures(), CAPTIONS)
    )
    return Outputs(image, text, scale_and_bias(model[0].model))
