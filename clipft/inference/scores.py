"""From ranks to the scores that users read, with their uncertainty."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Z_95 = 1.959964
WAYS = ("image_to_text", "text_to_image")
_CUTS = {**dict.fromkeys(WAYS, ("r", (1, 5, 10))), "zero_shot": ("top", (1, 5))}


@dataclass
class Scores:
    ranks: dict[str, np.ndarray]  # one for each query, by task
    pictures_digest: str = ""  # of the pictures that could be read, in order
    by_size: dict[int, "Scores"] = field(default_factory=dict)
    general: "Scores | None" = None
    classes: int = 0
    review: dict[str, Any] = field(default_factory=dict)

    @property
    def hits(self) -> dict[str, np.ndarray]:
        return {
            f"{task}_{_CUTS[task][0]}{cut}": ranks <= cut
            for task, ranks in self.ranks.items()
            for cut in _CUTS[task][1]
        }

    def plain(self) -> dict[str, Any]:
        hits = self.hits
        result: dict[str, Any] = {name: float(hit.mean()) for name, hit in hits.items()}
        result["mean_recall"] = float(np.mean([result[name] for name in hits if name.startswith(WAYS)]))
        result |= {f"{way}_median_rank": float(np.median(self.ranks[way])) for way in WAYS}
        result |= {"images": len(self.ranks["image_to_text"]), "captions": len(self.ranks["text_to_image"])}
        result |= {"classes": self.classes} if self.classes else {}
        result["intervals"] = {name: wilson_interval(int(hit.sum()), len(hit)) for name, hit in hits.items()}
        if self.by_size:
            result["by_size"] = {str(size): scores.plain() for size, scores in self.by_size.items()}
        if self.general:
            result["general"] = self.general.plain()
        return result

    def change_from(self, base: "Scores") -> dict[str, dict[str, Any]]:
        """Both saw the same queries, so each is compared with itself; that narrows the interval."""
        before = base.hits
        gains = {name: hit.astype(float) - before[name] for name, hit in self.hits.items()}
        changes = {name: _paired_change(gained) for name, gained in gains.items()}
        ways = [[gained for name, gained in gains.items() if name.startswith(way)] for way in WAYS]
        if all(ways):
            # The two ways rank the same pairs, so their errors are taken to add up and not to cancel.
            both = [_paired_change(np.mean(gained, axis=0)) for gained in ways]
            changes["mean_recall"] = {
                key: np.mean([way[key] for way in both], axis=0).tolist() for key in both[0]
            }
        return changes


def _paired_change(gained: np.ndarray) -> dict[str, Any]:
    # Half a query each way (Agresti and Min) keeps the interval open when nothing changed.
    count, squares = len(gained) + 2, np.square(gained).sum() + 1
    centre = float(gained.sum() / count)
    margin = Z_95 * math.sqrt(squares - gained.sum() ** 2 / count) / count
    return {
        "value": float(gained.mean()),
        "interval": [max(-1.0, centre - margin), min(1.0, centre + margin)],
    }


def wilson_interval(hits: int, count: int) -> list[float]:
    centre = (hits + Z_95**2 / 2) / (count + Z_95**2)
    margin = Z_95 * math.sqrt(hits * (count - hits) / count + Z_95**2 / 4) / (count + Z_95**2)
    return [max(0.0, centre - margin), min(1.0, centre + margin)]
