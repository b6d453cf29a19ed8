"""`open_model`: the one place that decides which weights `ckpt=` and `model=` mean."""

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

from clipft.checkpoint.classifier import Classifier
from clipft.checkpoint.format import Checkpoint
from clipft.checkpoint.locate import Origin, best_checkpoint, find
from clipft.checkpoint.resolve import inference_config, new_config
from clipft.checkpoint.run_folder import RunFolder
from clipft.config.compose import Overrides
from clipft.config.model_folders import backend_of, result_of, run_around
from clipft.config.schema import Config
from clipft.data.stream.loader import Loader
from clipft.errors import ConfigError
from clipft.inference import exports
from clipft.inference.classifying import classes_of_run
from clipft.inference.features import FeatureStore, embedding_with
from clipft.memory.inference import plan_inference
from clipft.models import build
from clipft.models.encoder import Encoder
from clipft.models.precision import Precision, choose_precision
from clipft.models.stored import StoredModel
from clipft.reporting import console
from clipft.util.devices import choose_device, explaining_out_of_memory
from clipft.util.locations import redact


@dataclass(frozen=True)
class OpenModel:
    """Nothing is loaded until it is asked for."""

    config: Config
    checkpoint: Checkpoint | None = None  # with one, the base model is named too
    run: RunFolder | None = None  # that trained these weights
    export: Path | None = None  # an adapter or an ONNX model
    result: Path | None = None  # the `model/` that the checkpoint has become

    @property
    def name(self) -> str:
        """For people. It identifies nothing, since a folder can move or be written again."""
        place = self.export or (self.checkpoint and self.checkpoint.path) or (self.run and self.run.path)
        model = self.config.model
        return redact(str(place or (model.pretrained if os.sep in (model.pretrained or "") else model.name)))

    @cached_property
    def stored(self) -> StoredModel:
        if self.export and exports.is_onnx(self.export):
            raise ConfigError(f"{self.export} is an ONNX model, which holds no torch weights. Name its run.")
        stored = build.stored_model(self.config, self.checkpoint, self.result)
        return exports.with_adapter(stored, self.export) if self.export else stored

    def encoder(self, alpha: float = 1.0, defers: bool = False) -> Encoder:
        device, precision = choose_device(self.config.device), self.config.precision
        with explaining_out_of_memory("while the model was loading"):
            chosen = Precision() if precision.dtype == "auto" else choose_precision(precision, device)
            return self.stored.encoder(device, chosen, alpha, defers)

    def classifier(self, alpha: float = 1.0) -> Classifier | None:
        """Its calibration holds for one set of weights. A blend, another step or size gets only the names."""
        run, model, folder, is_same = self.run, self.config.model, self.export, alpha == 1
        if not self.checkpoint:
            folder, is_same = folder or Path(model.pretrained or "none"), is_same and not model.is_resized
        elif run and self.checkpoint.state.step == run.summary.get("model_step"):
            folder = run.path / "model"
        if folder and (own := Classifier.read(folder)):
            return own if is_same else own.for_other_weights()
        if run and (other := Classifier.read(run.path / "model") or Classifier.read(run.path)):
            return other.for_other_weights()
        if not (run or self.checkpoint) or (run and "classes" in run.summary):
            return None
        checkpoint = self.checkpoint or (next(reversed(run.checkpoints().values()), None) if run else None)
        return classes_of_run(Origin(run, checkpoint), self.config)

    def features(
        self, alpha: float = 1.0, scored: int = 0, is_kept: bool = True
    ) -> AbstractContextManager[FeatureStore]:
        """`is_kept` uses the disk cache, and so may never need to load a tower."""
        return self.store(alpha, scored, is_kept).working(self.config.cache if is_kept else None)

    def store(self, alpha: float = 1.0, scored: int = 0, defers: bool = False) -> FeatureStore:
        """`scored` counts the embeddings that will be in memory at once."""
        if self.export and exports.is_onnx(self.export):
            return exports.onnx_features(self.export, self.config)
        source, device = self.stored.source, choose_device(self.config.device)
        size, workers, prefetch = plan_inference(self.config, source, device, scored)
        encoder, loader = self.encoder(alpha, defers), Loader(source.preprocessing, workers, prefetch)
        for name in encoder.deferred.keys() & encoder.text.layers.depths.keys() if scored else ():
            encoder.deferred[name].read()  # now, so that an overwrite cannot pass for this model's later
        return FeatureStore(
            embedding_with(encoder),
            loader,
            size,
            device,
            logit_scale=encoder.logit_scale.exp().item(),
            identity=cache(lambda: build.image_identity(source, encoder)),
            in_fp32=encoder.scoring,
        )


def open_model(
    ckpt: str | None, overrides: Overrides, *, with_base: bool = False, reads_data: bool = False
) -> OpenModel:
    """A run means its result, and a checkpoint means itself. With no `ckpt`, the overrides may name a model.

    A finished run's `model/` needs nothing else. `with_base` adds the checkpoint of the same weights, by
    which they can be compared and blended with the base model.
    """
    folder, touched = Path(ckpt or "latest").expanduser().absolute(), overrides.touched
    if exports.is_onnx(folder):
        return OpenModel(
            new_config(replace(overrides, values={"model.name": ckpt} | overrides.values)), export=folder
        )
    if exports.is_adapter(folder):
        values = overrides.values | exports.base_of_adapter(folder)
        return OpenModel(new_config(replace(overrides, values=values)), export=folder)
    if ckpt and backend_of(folder):
        return _named_model(replace(overrides, values=overrides.values | {"model.pretrained": ckpt}))
    is_folder = Path(touched.get("model.pretrained") or "none").expanduser().is_dir()
    if ckpt is None and (is_folder or "model.name" in touched or "model.backend" in touched):
        return _named_model(overrides)

    origin, result = find(ckpt or "latest", touched.get("run.dir")), None
    if origin.run and not origin.checkpoint:
        origin, result = _result(origin.run, with_base)
    config = inference_config(origin, overrides, None if origin.checkpoint else result, reads_data=reads_data)
    if ckpt in (None, "latest", "best") and origin.run:
        step = f", at step {origin.checkpoint.state.step:,}" if origin.checkpoint else ""
        console.say(f"Using the run {origin.run.path}{step}.")
    return OpenModel(config, origin.checkpoint, origin.run, result=result)


def _named_model(overrides: Overrides) -> OpenModel:
    config = new_config(overrides)
    run = run_around(Path(config.model.pretrained or "none"))
    return OpenModel(config, run=RunFolder(run) if run else None)


def _result(run: RunFolder, with_base: bool) -> tuple[Origin, Path | None]:
    """The checkpoint of the run's model, and its `model/` if it has ended."""
    if not (result := result_of(run.path)):
        if not (checkpoint := best_checkpoint(run)):
            raise ConfigError(f"{run.path} has no checkpoint yet. Continue it with `clipft resume`.")
        return Origin(run, checkpoint), None
    checkpoint = run.checkpoints().get(run.summary.get("model_step", run.summary["steps"]))
    if checkpoint and with_base and not checkpoint.damage(with_optimizer=False):
        return Origin(run, checkpoint), result
    if with_base:
        console.warn(f"{result} has no whole checkpoint any more, so it is used without its base model.")
    return Origin(run, None), result
