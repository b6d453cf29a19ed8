"""Sizes and durations as people write them."""

import re
from typing import NewType

Bytes = NewType("Bytes", int)
Seconds = NewType("Seconds", float)

MIB = 2**20
GIB = 2**30

_BYTE_UNITS = {
    "b": 1,
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)},
    **{prefix + end: 1024**power for power, prefix in enumerate("kmgt", 1) for end in ("", "i", "ib")},
}
_TIME_UNITS = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"


def parse_bytes(value: object) -> Bytes:
    match = re.fullmatch(rf"{_NUMBER}\s*([a-z]*)", str(value).strip().lower())
    if match and match[2] in _BYTE_UNITS:
        return Bytes(int(float(match[1]) * _BYTE_UNITS[match[2]]))
    # A small bare number is a forgotten unit, not a count of bytes.
    if match and not match[2] and not 0 < float(match[1]) < MIB:
        return Bytes(int(float(match[1])))
    raise ValueError("a size with its unit, like 3GiB or 512MiB")


def parse_seconds(value: object) -> Seconds:
    text = str(value).replace(" ", "").lower()
    if re.fullmatch(_NUMBER, text):
        return Seconds(float(text))
    if clock := re.fullmatch(r"(\d+):(\d\d):(\d\d)", text):
        return Seconds(int(clock[1]) * 3600.0 + int(clock[2]) * 60 + int(clock[3]))
    if slurm := re.fullmatch(r"(\d+)-(\d\d?)(?::(\d\d))?(?::(\d\d))?", text):
        return Seconds(
            sum(float(n or 0) * unit for n, unit in zip(slurm.groups(), (86400, 3600, 60, 1), strict=True))
        )
    part = rf"{_NUMBER}(sec|min|[smhd])"
    if re.fullmatch(f"(?:{part})+", text):
        return Seconds(sum(float(count) * _TIME_UNITS[unit] for count, unit in re.findall(part, text)))
    raise ValueError("a duration, like 90s, 45m, 11h30m or 11:30:00")


def format_bytes(count: float) -> str:
    return f"{count / GIB:.2f} GiB" if abs(count) >= GIB else f"{count / MIB:.0f} MiB"


def format_seconds(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}"
