"""Give each picture a label and a confidence. A picture of something else gets no label.

    clipft classify ckpt=runs/leaves images=photos/ out=labels.csv
    clipft classify model=siglip-b-16 images=photos/ classes=[cat,dog] out=labels.html
    clipft classify ckpt=runs/leaves images=unlabelled/ pick=20 out=next.html

A model that was trained on labels knows its classes. Any other needs `classes=`. On the page you can correct
the labels, and save them for the next `fit`.
"""

import contextlib
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from clipft.commands.call import CKPT_HELP, Call
from clipft.config.schema import REQUIRED, key
from clipft.reporting import console

JSON = True


@dataclass(frozen=True)
class Arguments:
    images: str = key(REQUIRED, "An image, or a folder of them.")
    ckpt: str | None = key(None, CKPT_HELP)
    classes: tuple[str, ...] = key(
        (), "Other names than the model's own: a list, or a file with one on each line."
    )
    out: str | None = key(None, "A `.csv` file of the labels, or an `.html` page to label on.")
    pick: int | None = key(
        None, "Keep only so many pictures: those that are most worth labelling.", at_least=1
    )
    tolerance: float = key(
        1.0, "How unusual a picture may be and still get a label. Less declines more pictures.", at_least=0
    )


def run(call: Call) -> None:
    from clipft.auditing import labelling
    from clipft.auditing.review_page import as_trained
    from clipft.data.datasets import open_images
    from clipft.inference import results
    from clipft.inference.classifying import chosen, embedded, warn_if_uncalibrated
    from clipft.inference.features import readable
    from clipft.inference.open_model import open_model

    arguments = call.arguments(Arguments)
    with contextlib.redirect_stdout(sys.stderr):  # standard output is for the results
        model = open_model(arguments.ckpt, call.overrides())
    out = results.Output(arguments.out, model.config.cache, ".csv", ".html") if arguments.out else None
    page = out if out and out.path.suffix.lower() == ".html" else None
    classifier = chosen(model.config, model.classifier(), arguments.classes or None)
    pictures = open_images(arguments.images, model.config.cache)
    warn_if_uncalibrated(classifier)
    counts: Counter[bool] = Counter()

    def classified() -> Iterator[labelling.Classified]:
        ready = embedded(classifier, store)
        for batch in readable(store.image_batches(pictures, "Classifying")):
            records = ready.records(batch.embeddings, arguments.tolerance)
            for sample, row, record in zip(batch.samples, batch.embeddings, records, strict=True):
                yield labelling.Classified(sample, row.copy(), {"image": sample.key, **record})

    def records() -> Iterator[results.Record]:
        found: Iterable[labelling.Classified] = classified()
        if page or arguments.pick:
            labeller = labelling.Labelling(as_trained(model, call.overrides()), classifier, store)
            found = labeller.picked(found, arguments.pick) if arguments.pick else found
            found = labeller.into_page(found, page, bool(arguments.pick)) if page else found
        for each in found:
            counts[each.record["label"] is None] += 1
            yield each.record

    with model.features() as store:
        written = results.into_csv(records(), out) if out and not page else records()
        if call.json:
            call.emit_each(written)
        for record in written:
            if not out:
                labels = ", ".join(record.get("labels") or [record["label"] or f"({results.NO_LABEL})"])
                console.say(f"{record['confidence']:.3f}  {labels}  {record['image']}")
    if out:
        classified_count = console.counted(counts.total(), "picture")
        console.say(f"Wrote {out.path}: {classified_count}, {counts[True]:,} of them with no label.")
