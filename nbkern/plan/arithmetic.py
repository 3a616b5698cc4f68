"""Integer helpers."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def divisor(value: int) -> dict[str, int]:
    """The argument for a `Divisor`: n // value == n * multiplier >> shift for every n in [0, 2**31)."""
    shift = 31 + (value - 1).bit_length()
    return {"value": value, "multiplier": ceil_div(1 << shift, value), "shift": shift}
