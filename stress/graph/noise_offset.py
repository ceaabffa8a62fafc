"""The input that tells a model with fixed noise where to read it."""

import numpy as np

from stress.tensors.differences import digest
from stress.tensors.types import Values

OFFSET = "modelstress.noise_offset"
TABLE_SIZE = 16381  # a prime, so that no row of a tensor repeats another


def with_noise_offset(inputs: Values) -> Values:
    return inputs | {OFFSET: np.array([int(digest([inputs]), 16) % TABLE_SIZE], np.int64)}
