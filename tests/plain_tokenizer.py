"""A tokenizer that a worker process can import in a moment, unlike a model's."""

import numpy as np


def tokenize(captions):
    return np.array([list(caption.encode()[-16:].ljust(16)) for caption in captions], np.int64)
