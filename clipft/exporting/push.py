"""Upload an export to the Hugging Face Hub."""

import re
from pathlib import Path

import huggingface_hub

from clipft.errors import ClipftError, ConfigError
from clipft.reporting import console
from clipft.util.hub import reason_of

_OF_A_MODEL = re.compile(r"[^/]+\.(json|safetensors|bin|onnx)")


def check_target(repo: str) -> None:
    """Before the export, which can take minutes."""
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", repo, re.ASCII):
        raise ConfigError(f"push={repo} is not the name of a repository. Write push=OWNER/NAME.")
    if not huggingface_hub.get_token():
        raise ConfigError("push= needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")


def push(folder: Path, repo: str, private: bool) -> str:
    """Returns the model's address."""
    api = huggingface_hub.HfApi()
    try:
        url = api.create_repo(repo, private=private, exist_ok=True)
        before = api.model_info(repo)
        if private and not before.private:
            raise ValueError("it exists and is public, and only private=false publishes a model")
        names = (file.rfilename for file in before.siblings or ())
        if stale := [name for name in names if _OF_A_MODEL.fullmatch(name) and not (folder / name).exists()]:
            raise ValueError(f"it holds {stale[0]} of another export, which would be loaded with this one")
        api.upload_folder(repo_id=repo, folder_path=folder, commit_message="Upload a model written by clipft")
    except Exception as error:  # the hub client's errors share no base class across versions
        command = f"hf upload OWNER/NAME {folder}" + (" --private" if private else "")
        raise ClipftError(
            f"Nothing was uploaded to {repo}: {reason_of(error)}\n"
            f"The export is whole, and `{command}` uploads it."
        ) from None
    if before.private and not private:
        console.warn(f"{repo} was private, and stays so. Change that in its settings on the Hub.")
    return str(url)
