"""The largest inputs that are read. Past them a sample is skipped, by name."""

from clipft.util.units import MIB

MAX_PIXELS = 200_000_000
MAX_IMAGE_BYTES = 256 * MIB
MAX_TEXT_BYTES = MIB  # a caption file, a JSON member, or one line of a table
MAX_CAPTION_CHARACTERS = 20_000
