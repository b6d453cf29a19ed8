"""The parts of the report that show the user's own pictures and captions, from `examples.json`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from clipft.reporting.console import escape_html

Examples = Mapping[str, Any]
_MISSES_IN_VIEW = 12


def example_sections(examples: Examples) -> list[str]:
    return [section(examples) for section in (_classes, _misses, _suspects, _retrievals)]


def table(header: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    """The cells are markup already."""
    head = "".join(f"<th>{name}</th>" for name in header)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<div class="table"><table><tr>{head}</tr>{body}</table></div>'


def _classes(examples: Examples) -> str:
    rows = [
        [
            escape_html(each["name"]),
            f"{each['right']}&nbsp;of&nbsp;{each['pictures']}",
            escape_html(", ".join(f"{name} ({count})" for name, count in each["taken_for"])),
        ]
        for each in examples.get("classes", ())
    ]
    note = "<p>More pictures of these classes, or clearer names for them, help most.</p>"
    return f"<h2>Weakest classes</h2>{note}{table(['class', 'right', 'taken for'], rows)}" if rows else ""


def _misses(examples: Examples) -> str:
    cards = [
        _card(
            miss["picture"],
            f'<span class="right">✓ {escape_html("; ".join(miss["right"]))}</span>'
            f'<span class="wrong">✗ {escape_html(miss["guess"])}</span>',
        )
        for miss in examples.get("misses", ())
    ]
    if not cards:
        return ""
    shown = f" The worst {len(cards)} are shown." * (examples["missed"] > len(cards))
    rest = cards[_MISSES_IN_VIEW:]
    return (
        f"<h2>Misses</h2><p>The model gets {examples['missed']:,} of the validation pictures wrong.{shown} "
        f"Each has its right answer (✓) and the model's (✗).</p>{_grid(cards[:_MISSES_IN_VIEW])}"
        + f"<details><summary>{len(rest)} more</summary>{_grid(rest)}</details>"
        * bool(rest)
    )


def _suspects(examples: Examples) -> str:
    cards = [
        _card(pair["picture"], f"<span>{escape_html(pair['caption'])}</span>")
        for pair in examples.get("suspects", ())
    ]
    note = "<p>In training, these pictures agreed least with their captions. Look for wrong labels here.</p>"
    return f"<h2>Least plausible training pairs</h2>{note}{_grid(cards)}" if cards else ""


def _retrievals(examples: Examples) -> str:
    by_query: dict[str, list[str]] = defaultdict(list)
    for when in ("before", "after"):
        for found in examples.get(when) or ():
            pictures = found["pictures"]
            is_miss = "answer" in found and not any(picture["is_right"] for picture in pictures)
            strip = "".join(map(_picture, pictures))
            if is_miss:
                strip += _picture(found["answer"], "missed")
            by_query[found["query"]].append(
                f'<div><small>{when}</small><div class="strip">{strip}</div></div>'
            )
    blocks = "".join(
        f'<h3>{escape_html(query)}</h3><div class="strips">{"".join(strips)}</div>'
        for query, strips in by_query.items()
    )
    note = (
        "<p>The top pictures, best first. A green frame marks a right one. Where none is right, the right "
        "picture follows in a dashed frame.</p>"
    )
    return f"<h2>What captions retrieve</h2>{note}{blocks}" if blocks else ""


def _grid(cards: Iterable[str]) -> str:
    return f'<div class="cards">{"".join(cards)}</div>'


def _card(picture: Mapping[str, Any], text: str) -> str:
    key = f"<small>{escape_html(picture['key'])}</small>"
    return f"<figure>{_picture(picture)}<figcaption>{text}{key}</figcaption></figure>"


def _picture(picture: Mapping[str, Any], kind: str = "") -> str:
    if not picture.get("jpeg"):
        return ""
    key, kind = escape_html(picture["key"]), kind or "right" * bool(picture.get("is_right"))
    source = f"data:image/jpeg;base64,{escape_html(picture['jpeg'])}"
    return f'<img class="{kind}" alt="{key}" title="{key}" src="{source}">'
