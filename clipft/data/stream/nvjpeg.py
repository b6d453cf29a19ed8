"""Decode a batch's plain JPEGs on the GPU, through torchvision's nvJPEG."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import torchvision.io
from torch import Tensor

from clipft.data.sample import Picture
from clipft.data.stream.decode import DecodedImage, decode_pictures
from clipft.data.stream.transforms import MOST_JPEG_PIXELS, Canvas
from clipft.errors import first_line
from clipft.reporting import console
from clipft.util.devices import CAPTURE_LOCK, own_stream, runtime, to_device
from clipft.util.transfer import take

MOST_AT_ONCE, PIXELS_AT_ONCE = 32, 2 * MOST_JPEG_PIXELS


def scratch_bytes(canvas_bytes: int) -> int:
    """A group at full size, one of its pictures in fp32, and two copies of its canvases in fp32."""
    return 3 * PIXELS_AT_ONCE + 12 * MOST_JPEG_PIXELS + 8 * MOST_AT_ONCE * canvas_bytes


class JpegDecoder:
    """It works on a stream of its own, from the thread that feeds the step."""

    def __init__(self, canvas: Canvas, device: torch.device) -> None:
        self.canvas, self.device, self.gpu = canvas, device, runtime(device)
        self.main, self.stream = self.gpu.current_stream(device), own_stream(device, "decoding")
        self._refusal, self._has_warned = "", False
        # Its successor, TorchCodec, must match torch's version, which a notebook does not let us choose.
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="torchvision.io")

    def __call__(
        self, results: list[Any], pixels: np.ndarray, pictures: Sequence[Picture]
    ) -> tuple[Tensor, list[Any]]:
        """From what `decode_pictures` gave, to the readable pictures' canvases and the final results."""
        results, on_host = list(results), replace(self.canvas, leaves_jpegs=False)
        with CAPTURE_LOCK, self.gpu.stream(self.stream):
            out = torch.empty(len(results), *self.canvas.size, 3, dtype=torch.uint8, device=self.device)
            # The host has the last word on a file that the device refuses.
            for row in [row for rows in _groups(results) for row in self._fill(out, results, rows)]:
                results[row : row + 1] = decode_pictures([pictures[row]], on_host, pixels[row : row + 1])
                if isinstance(results[row], DecodedImage) and not self._has_warned:
                    self._has_warned = True
                    console.warn(f"The host decodes the JPEGs that the GPU does not: {self._refusal}")
            kept = [row for row, result in enumerate(results) if isinstance(result, DecodedImage)]
            if others := [row for row in kept if results[row].jpeg is None]:
                self._put(out, others, to_device(pixels[others], self.device))
            out = out if len(kept) == len(out) else take(out, np.array(kept, np.int64))
            out.record_stream(self.main)
            self.stream.synchronize()
        return out, results

    def _fill(self, out: Tensor, results: list[Any], rows: list[int]) -> list[int]:
        """Returns the rows that were refused."""
        try:
            self._put(out, rows, self._canvases([results[row] for row in rows]))
        except (RuntimeError, AttributeError) as error:
            # One bad file fails them all, and a picture's pixels must not depend on that.
            self._refusal = first_line(error)
            return (
                rows if len(rows) == 1 else [bad for row in rows for bad in self._fill(out, results, [row])]
            )
        finally:
            self.stream.synchronize()  # nvJPEG writes from its own stream, into memory that this one frees
        return []

    def _put(self, out: Tensor, rows: list[int], canvases: Tensor) -> None:
        out.index_copy_(0, to_device(np.array(rows), self.device), canvases)

    def _canvases(self, pictures: list[DecodedImage]) -> Tensor:
        files = [torch.frombuffer(picture.jpeg, dtype=torch.uint8) for picture in pictures]
        decoded = torchvision.io.decode_jpeg(files, torchvision.io.ImageReadMode.RGB, self.device)
        sizes = np.array([(picture.width, picture.height) for picture in pictures])
        margins, resized = self.canvas.margins(sizes), []
        for whole, (left, top, right, bottom) in zip(
            decoded, np.c_[margins, sizes - margins].tolist(), strict=True
        ):
            part = whole[None, :, top:bottom, left:right].float()
            resized.append(
                F.interpolate(part, self.canvas.size, mode=self.canvas.spec.interpolation, antialias=True)
            )
        return torch.cat(resized).clamp_(0, 255).round_().byte().permute(0, 2, 3, 1)


def _groups(pictures: Sequence[DecodedImage | str]) -> Iterator[list[int]]:
    rows: list[int] = []
    pixels = 0
    for row, picture in enumerate(pictures):
        if isinstance(picture, str) or picture.jpeg is None:
            continue
        if len(rows) == MOST_AT_ONCE or pixels + picture.width * picture.height > PIXELS_AT_ONCE:
            yield rows
            rows, pixels = [], 0
        rows.append(row)
        pixels += picture.width * picture.height
    if rows:
        yield rows
