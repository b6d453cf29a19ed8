"""Upload an export to the Hugging Face Hub."""

import re
from pathlib import Path

import huggingface_hub

from clipft.errors import ClipftError, ConfigError, first_line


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
        if private and not api.model_info(repo).private:
            raise ValueError("it exists and is public, and only private=false publishes a model")
        api.upload_folder(repo_id=repo, folder_path=folder, commit_message="Upload a model written by clipft")
    except Exception as error:  # the hub client's errors share no base class across versions
        raise ClipftError(
            f"Nothing was uploaded to {repo}: {first_line(error)}\n"
            f"The export is whole, and `hf upload {repo} {folder}{' --private' * private}` uploads it."
        ) from None
    return str(url)
