"""A classifier's results class by class: the table, the confusion matrix, and which classes got worse."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from clipft.reporting import console

_IN_A_MATRIX, _NAMED = 12, 8

Row = Mapping[str, Any]


def compared(before: Sequence[Row], after: Sequence[Row]) -> list[dict[str, Any]]:
    """From two models' hits on the same pictures, the weakest class first. `before` may be empty."""
    rows, earlier = [], {each["name"]: each for each in before}
    for each in after:
        hits, right = each["hits"], sum(each["hits"])
        row = {
            "name": each["name"],
            "pictures": len(hits),
            "right": right,
            "recall": right / len(hits) if hits else None,
            "precision": right / each["given"] if each["given"] else None,
            "taken_for": each["taken_for"],
        }
        if was := earlier.get(each["name"]):
            changes = Counter(now - then for now, then in zip(hits, was["hits"], strict=True))
            row["right_before"] = sum(was["hits"]) if was["is_known"] else None
            row["is_clearly_worse"] = _sign_test(changes[-1], changes[1]) < 0.05
        rows.append(row)
    return sorted(rows, key=lambda row: (row["recall"] is None, row["recall"], -row["pictures"]))


def _sign_test(lost: int, gained: int) -> float:
    """The chance of losing this many pictures or more, if a loss were as likely as a gain."""
    total, ways, at_most = lost + gained, 1, 0
    for count in range(gained + 1):
        at_most, ways = at_most + ways, ways * (total - count) // (count + 1)
    return at_most / 2**total


def class_table(classes: Sequence[Row], confusions: int = 3) -> tuple[list[str], list[list[str]]]:
    def share(count: float | None, total: int = 1) -> str:
        return "–" if count is None or not total else f"{count / total:.2f}"

    has_before = any("right_before" in each for each in classes)
    rows = [
        [
            each["name"],
            f"{each['pictures']:,}",
            *([share(each.get("right_before"), each["pictures"])] if has_before else []),
            share(each["recall"]),
            share(each["precision"]),
            ", ".join(f"{name} ({times:,})" for name, times in list(each["taken_for"].items())[:confusions]),
        ]
        for each in classes
    ]
    recalls = ["recall before", "recall"] if has_before else ["recall"]
    return ["class", "pictures", *recalls, "precision", "taken for"], rows


def say_classes(classes: Sequence[Row]) -> None:
    if classes:
        title = "Classes" if len(classes) <= _IN_A_MATRIX else f"The weakest of {len(classes):,} classes"
        console.table(title, *class_table(classes[:_IN_A_MATRIX], confusions=1))


def confusion_matrix(classes: Sequence[Row]) -> dict[str, list[tuple[int, float]]]:
    """Each cell's count, and its share of the row. Of many classes, those that are confused most."""
    pairs = Counter({(each["name"], name): n for each in classes for name, n in each["taken_for"].items()})
    by_name = {each["name"]: each for each in classes}
    confused = (name for pair, _ in pairs.most_common() for name in pair)
    names = sorted(list(dict.fromkeys([*confused, *by_name]))[:_IN_A_MATRIX])
    matrix = {}
    for name in names:
        counts = by_name[name]["taken_for"] | {name: by_name[name]["right"]}
        total = max(1, by_name[name]["pictures"])
        matrix[name] = [(counts.get(other, 0), counts.get(other, 0) / total) for other in names]
    return matrix


def changes_since_earlier(classes: Sequence[Row], dropped: Sequence[str]) -> Iterator[str]:
    """`dropped` are the earlier model's classes that this run's data lacks."""
    scored = [each for each in classes if each["pictures"] and "right_before" in each]
    known = [each for each in scored if each["right_before"] is not None]
    worse = [each for each in known if each["right"] < each["right_before"]]
    worse.sort(key=lambda each: (each["right"] - each["right_before"]) / each["pictures"])
    if worse:
        falls = [
            f"{e['name']} ({e['right_before']:,} to {e['right']:,} right of {e['pictures']:,})" for e in worse
        ]
        count = console.counted(len(worse), "class", "classes")
        yield f"{count} got worse than in the earlier run: {_listed(falls)}."
        if clear := [each["name"] for each in worse if each["is_clearly_worse"]]:
            yield f"The fall is too large to be chance for {_listed(clear)}."
        else:
            yield "With so few pictures, that may be chance."
    elif known:
        yield "No class got worse than in the earlier run."
    if new := [f"{e['name']} ({e['right']:,} right of {e['pictures']:,})" for e in scored if e not in known]:
        yield f"New since the earlier run: {_listed(new)}."
    if unscored := [e["name"] for e in classes if not e["pictures"] and e.get("right_before") is not None]:
        yield f"No validation picture shows whether these got worse: {_listed(unscored)}."
    if dropped:
        yield (
            f"This data lacks {_listed(dropped)}, which the model no longer gives as a label. To keep a "
            "class, add its pictures to data.train."
        )


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else "")
