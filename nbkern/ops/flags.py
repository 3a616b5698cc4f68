"""The options that are true or false."""

from typing import Any

import numpy as np


def read_flag(flag: Any, name: str) -> bool:
    if not isinstance(flag, bool | np.bool_):
        raise ValueError(f"{name} is {flag!r}; it must be True or False.")
    return bool(flag)
