"""Where a run is written: a folder, which for a run in a bucket is its local copy."""

from pathlib import Path

from clipft.checkpoint.bucket import Bucket, is_bucket
from clipft.checkpoint.run_folder import RunFolder
from clipft.config.schema import Config


def folder_for(config: Config) -> RunFolder:
    if not (named := config.run.dir):
        return RunFolder.named_after(config.model.name or "")
    return Bucket(named).local if is_bucket(named) else RunFolder(Path(named).expanduser().absolute())


def refuse_if_used(run: RunFolder, named: str | None) -> None:
    if named and is_bucket(named):
        Bucket(named).refuse_if_used()
    run.refuse_if_used()
