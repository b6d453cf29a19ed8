"""A tiny model of every family, each made by its own library once for each process."""

import functools
import gc
import io
import json
import re
import runpy
import shutil
import string
import tempfile
from pathlib import Path

import open_clip
import sentencepiece
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from clipft.data.sources.demo import SCENES, DemoPicture
from support import CAPTIONS, ON_CPU, cli

_home = tempfile.TemporaryDirectory(prefix="clipft-zoo-")
SENTENCES = [*CAPTIONS, *(DemoPicture(scene, 0).caption for scene in range(len(SCENES)))]
WORDS = sorted({word for sentence in SENTENCES for word in sentence.split()})

VIT = {"image_size": 32, "patch_size": 8, "width": 16, "head_width": 8, "layers": 2}
TEXT = {"context_length": 16, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 2}
WORD_TEXT = TEXT | {"vocab_size": 64, "hf_tokenizer_name": "words", "pool_type": "eos", "eos_id": 2}
COCA_TEXT = WORD_TEXT | {"pool_type": "argmax", "embed_cls": True, "output_tokens": True, "bos_id": 1}
COCA = {
    "custom_text": True,
    "vision_cfg": VIT
    | {"attentional_pool": True, "attn_pooler_heads": 2, "attn_pooler_queries": 5, "output_tokens": True},
    "text_cfg": COCA_TEXT,
    "multimodal_cfg": TEXT | {"vocab_size": 64},
}
OPEN_CLIP = {
    "vit": {"vision_cfg": VIT, "text_cfg": TEXT, "quick_gelu": True},
    "scaled-vit": {
        "vision_cfg": VIT | {"ls_init_value": 0.5, "pool_type": "avg"},
        "text_cfg": WORD_TEXT | {"ls_init_value": 0.5},
    },
    "resnet": {"vision_cfg": {"image_size": 32, "layers": [1, 1, 1, 2], "width": 4}, "text_cfg": WORD_TEXT},
    "convnext": {
        "vision_cfg": {
            "image_size": 32,
            "timm_model_name": "convnext_atto",
            "timm_pool": "",
            "timm_model_kwargs": {
                "depths": [1, 1, 2, 1],
                "dims": [8, 8, 16, 16],
                "conv_mlp": False,
                "ls_init_value": 0.5,
            },
        },
        "text_cfg": WORD_TEXT,
    },
    "timm": {
        "custom_text": True,
        "init_logit_bias": -3,
        "vision_cfg": {
            "image_size": 32,
            "timm_model_name": "vit_base_patch16_siglip_224",
            "timm_pool": "map",
            "timm_proj": "none",
            "timm_model_kwargs": {"img_size": 32, "embed_dim": 16, "depth": 2, "num_heads": 2},
        },
        "text_cfg": WORD_TEXT | {"no_causal_mask": True, "proj_bias": True, "pool_type": "last"},
    },
    "bert-text": {"vision_cfg": VIT, "text_cfg": {"context_length": 16, "hf_tokenizer_name": "words"}},
    "coca": COCA,
}
TRANSFORMERS = ("clip", "siglip", "sentence-transformers", "remote")
FAMILIES = (*OPEN_CLIP, *TRANSFORMERS, "custom")
# These are held to their library through its own processor too.
DUAL_ENCODERS = ("siglip2", "naflex", "metaclip_2", "chinese_clip", "altclip", "dual", "align", "owlvit")


def _captioned(name, scenes):
    (path := Path(_home.name) / name).mkdir()
    for picture in (DemoPicture(scene, 0) for scene in scenes):
        (path / f"{picture.caption}.png").write_bytes(picture.read())
        (path / f"{picture.caption}.txt").write_text(picture.caption)
    return path


# Reading and scoring all of the demo's pictures would be half of such a run's time.
SHORT_RUN = ("data=folder", f"data.train={_captioned('train', range(0, 72, 6))}", "train.batch_size=6")
SHORT_RUN += (f"data.val={_captioned('val', range(1, 72, 13))}", "optim.lr=1e-2", "optim.warmup=0")


def words(family):
    """The overrides that name this family's model."""
    gc.freeze()  # or each collection in a command would spend half a second on the libraries' objects
    path, trust = folder(family), ["model.trust_remote_code=true"] if family in ("remote", "custom") else []
    if family == "custom":
        named = [
            "model=custom",
            f"model.name={path}/towers.py:make",
            f"model.pretrained={path}/model.safetensors",
        ]
    elif family in OPEN_CLIP:
        named = ["model=open-clip", f"model.name=local-dir:{path}"]
    else:
        named = ["model=transformers", f"model.name={path}"]
    return [*named, *trust, *ON_CPU]


@functools.cache
def folder(family):
    path = Path(_home.name) / family
    path.mkdir()
    torch.manual_seed(0)
    if family in OPEN_CLIP:
        write_open_clip(path, OPEN_CLIP[family])
    elif family in DUAL_ENCODERS:
        _dual_encoder(path, family)
    else:
        writers = {"clip": _clip, "siglip": _siglip, "remote": _remote, "custom": _custom}
        writers.get(family, _sentence_transformers)(path)
    return path


@functools.cache
def trained(family, *overrides):
    """A run of two steps that keeps both checkpoints. Tests must not change it."""
    run = Path(tempfile.mkdtemp(dir=_home.name)) / "run"
    steps = ("train.steps=2", "checkpoint.every_steps=1", f"run.dir={run}")
    assert cli("train", *words(family), *SHORT_RUN, *steps, *overrides) == 0
    return run


def pictures(path, count, size=(48, 40)):
    """The demo's first `count` scenes as files, in order."""
    Path(path).mkdir()
    files = [Path(path) / f"{scene:02d}.png" for scene in range(count)]
    for scene, file in enumerate(files):
        Image.open(io.BytesIO(DemoPicture(scene, 7).read())).resize(size).save(file)
    return files


def plain(family, path=None):
    """The model in a folder as its own library loads it, without dropout."""
    path = Path(path or folder(family))
    if family in OPEN_CLIP:
        return open_clip.create_model(f"local-dir:{path}").eval()
    if family == "custom":
        model = runpy.run_path(str(folder(family) / "towers.py"))["make"]()["model"]
        model.load_state_dict(load_file(path / "model.safetensors"))
        stored = (safe_open(path / "model.safetensors", "pt").metadata() or {}).get("logit_scale")
        model.logit_scale = torch.nn.Parameter(
            torch.tensor(float(stored)) if stored else -torch.tensor(0.07).log()
        )
        return model.eval()
    path = path / "0_CLIPModel" if (path / "0_CLIPModel").exists() else path
    options = {"trust_remote_code": True, "use_text_flash_attn": False, "use_vision_xformers": False}
    model, report = transformers.AutoModel.from_pretrained(
        path,
        output_loading_info=True,
        use_kernels=False,
        dtype="float32",
        **(options if family == "remote" else {}),
    )
    assert not any(report.values()), report
    return model.float().requires_grad_().eval()


def plain_embeddings(model, pixels, tokens):
    tokens = torch.as_tensor(tokens)
    if hasattr(model, "get_image_features"):
        outputs = model.get_image_features(pixel_values=pixels), model.get_text_features(input_ids=tokens)
    elif hasattr(model, "encode_image"):
        outputs = model.encode_image(pixels), model.encode_text(tokens)
    else:
        outputs = model.pictures(pixels), model.words(tokens)
    return [F.normalize(getattr(output, "pooler_output", output)) for output in outputs]


def write_open_clip(path, settings):
    torch.manual_seed(0)
    settings = {"embed_dim": 16} | json.loads(json.dumps(settings))
    text = settings["text_cfg"]
    if "hf_tokenizer_name" in text:
        _word_tokenizer().save_pretrained(path)
    if "width" not in text:
        bert = _sizes(vocab_size=64, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
        transformers.BertConfig(**bert).save_pretrained(path / "bert")
        text |= {"hf_model_name": str(path / "bert"), "hf_model_pretrained": False}
    preprocess = {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]}
    (path / "open_clip_config.json").write_text(
        json.dumps({"model_cfg": settings, "preprocess_cfg": preprocess})
    )
    model = open_clip.create_model(f"local-dir:{path}", load_weights=False, pretrained_text=False)
    save_file(_with_noise(model).state_dict(), path / "open_clip_model.safetensors")


def _with_noise(model):
    """Add noise, since zero biases and unit gains would hide a weight that went to the wrong place."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model


def _word_tokenizer():
    vocabulary = {word: number for number, word in enumerate(["<pad>", "<s>", "</s>", "<unk>", *WORDS])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, model_max_length=16, **special)


def _sizes(**more):
    return {
        "hidden_size": 16,
        "intermediate_size": 40,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    } | more


def _clip(path):
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokens = [*letters, *(letter + "</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=40).save_pretrained(path)
    transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32).save_pretrained(path)
    text = _sizes(vocab_size=514, max_position_embeddings=40, bos_token_id=512, eos_token_id=513)
    vision = _sizes(image_size=32, patch_size=8)
    config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=12)
    _with_noise(transformers.CLIPModel(config)).save_pretrained(path)


def _siglip(path):
    with (path / "spiece.model").open("wb") as file:
        ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(SENTENCES), model_writer=file, vocab_size=48, minloglevel=2, **ids
        )
    options = {"model_max_length": 24, "model_input_names": ["input_ids"]}
    transformers.SiglipTokenizer(str(path / "spiece.model"), **options).save_pretrained(path)
    transformers.SiglipImageProcessor(size={"height": 32, "width": 32}).save_pretrained(path)
    text = _sizes(vocab_size=48, max_position_embeddings=24, bos_token_id=None, eos_token_id=1)
    config = transformers.SiglipConfig(text_config=text, vision_config=_sizes(image_size=32, patch_size=8))
    _with_noise(transformers.SiglipModel(config)).save_pretrained(path)


def _dual_encoder(path, family):
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    text = _sizes(vocab_size=64, max_position_embeddings=20, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    vision, tokenizer = _sizes(image_size=32, patch_size=8), _word_tokenizer()
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    kind, more = {"siglip2": "siglip", "naflex": "siglip2"}.get(family, family), {"projection_dim": 12}
    if kind.startswith("siglip"):
        tokenizer, more = _gemma_tokenizer(), {}
        text["vocab_size"] = len(tokenizer)
        processor = transformers.SiglipImageProcessor(size={"height": 32, "width": 32})
    if family == "naflex":
        vision = _sizes(num_patches=16, patch_size=8)
        processor = transformers.Siglip2ImageProcessor(patch_size=8, max_num_patches=16)
    if family in ("chinese_clip", "altclip", "dual", "align"):
        text |= still | ({"project_dim": 16} if family == "altclip" else {})
    if family == "dual":
        kind, text, vision = (
            "vision-text-dual-encoder",
            text | {"model_type": "bert"},
            vision | {"model_type": "vit"},
        )
        processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    if family == "align":
        vision = {"image_size": 32, "kernel_sizes": [3, 3], "in_channels": [32, 8], "out_channels": [8, 16]}
        vision |= {"strides": [1, 2], "num_block_repeats": [1, 1], "expand_ratios": [1, 2], "hidden_dim": 16}
        vision |= {"width_coefficient": 1.0, "depth_coefficient": 1.0, "drop_connect_rate": 0.0}
        more = {"projection_dim": 16, "temperature_init_value": 0.5}
        sizes = {"size": {"height": 40, "width": 40}, "crop_size": {"height": 32, "width": 32}}
        options = {
            "rescale_offset": True,
            "rescale_factor": 1 / 127.5,
            "do_normalize": False,
            "include_top": False,
        }
        processor = transformers.EfficientNetImageProcessor(
            do_center_crop=True, resample=2, **sizes, **options
        )
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision, **more)
    model = transformers.AutoModel.from_config(config)
    for module in (
        model.modules() if family == "align" else ()
    ):  # its own start gives every picture one embedding
        if isinstance(module, torch.nn.Conv2d | torch.nn.BatchNorm2d | torch.nn.Linear):
            module.reset_parameters()
    for part in (_with_noise(model), tokenizer, processor):
        part.save_pretrained(path)


def _gemma_tokenizer():
    """As SigLIP 2 is published: it tells capitals apart, whatever `do_lower_case` says."""
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *string.ascii_letters, *string.digits]
    options = {"add_bos_token": False, "add_eos_token": True, "do_lower_case": True, "padding_side": "right"}
    vocabulary = {token: number for number, token in enumerate(tokens)}
    return transformers.GemmaTokenizer(vocabulary, [], model_input_names=["input_ids"], **options)


def through_its_library(path, pictures, captions, length):
    """The model in a folder, and its embeddings, with nothing of clipft's."""
    model = transformers.AutoModel.from_pretrained(path, use_kernels=False).eval()
    pixels = transformers.AutoImageProcessor.from_pretrained(path, backend="pil")(
        pictures, return_tensors="pt"
    )
    options = {"padding": "max_length", "truncation": True, "max_length": length, "return_tensors": "pt"}
    tokens = transformers.AutoTokenizer.from_pretrained(path)(captions, **options)
    outputs = model.get_image_features(**pixels), model.get_text_features(**tokens)
    return model, *(F.normalize(output.pooler_output) for output in outputs)


def _sentence_transformers(path):
    """The layout of clip-ViT-B-32: a pickle in a subfolder, bare sizes, and a wrong end-of-text id."""
    inner = shutil.copytree(folder("clip"), path / "0_CLIPModel")
    torch.save(load_file(inner / "model.safetensors"), inner / "pytorch_model.bin")
    (inner / "model.safetensors").unlink()
    config = json.loads((inner / "config.json").read_text())
    config["text_config"]["eos_token_id"] = 2
    (inner / "config.json").write_text(json.dumps(config))
    processor = {"feature_extractor_type": "CLIPFeatureExtractor", "size": 32, "crop_size": 32}
    (inner / "preprocessor_config.json").write_text(json.dumps(processor))
    module = {"idx": 0, "name": "0", "path": "0_CLIPModel", "type": "sentence_transformers.models.CLIPModel"}
    (path / "modules.json").write_text(json.dumps([module]))


def _remote(path):
    from models import remote_code

    shutil.copy(remote_code.__file__, path)
    _word_tokenizer().save_pretrained(path)
    model = remote_code.TrapModel(
        remote_code.TrapConfig(use_text_flash_attn=False, use_vision_xformers=False)
    )
    save_file(model.state_dict(), path / "model.safetensors", {"format": "pt"})
    classes = {"AutoConfig": "remote_code.TrapConfig", "AutoModel": "remote_code.TrapModel"}
    config = {"model_type": "trap_clip", "auto_map": classes, "torch_dtype": "bfloat16"}
    config["text"] = {"torch_dtype": "bfloat16"}
    (path / "config.json").write_text(json.dumps(config))
    processor = {"size": 32, "resize_mode": "squash", "mean": [0.5] * 3, "std": [0.25] * 3}
    processor["auto_map"] = {"AutoImageProcessor": "remote_code.TrapProcessor"}
    (path / "preprocessor_config.json").write_text(json.dumps(processor))


def _custom(path):
    """The example in the manual, as it stands there."""
    manual = "".join(page.read_text() for page in Path(__file__).parents[2].glob("docs/*.md"))
    (path / "towers.py").write_text(re.search(r"```python\n(# towers\.py.*?)```", manual, re.DOTALL)[1])
    model = runpy.run_path(str(path / "towers.py"))["make"]()["model"]
    save_file(model.state_dict(), path / "model.safetensors")
