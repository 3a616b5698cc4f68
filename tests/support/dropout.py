"""Attention's pattern of dropout, a whole array at a time."""

import numpy as np

_WORD = 2**32 - 1


def _philox(counter, key):
    a, (b, c, d), keys = counter.astype(np.uint64), (0, 0, 0), [key & _WORD, key >> 32 & _WORD]
    for _ in range(10):
        left, right = a * 0xD2511F53, c * 0xCD9E8D57 + 0 * a
        a, b, c, d = right >> 32 ^ b ^ keys[0], right & _WORD, left >> 32 ^ d ^ keys[1], left & _WORD
        keys = [keys[0] + 0x9E3779B9 & _WORD, keys[1] + 0xBB67AE85 & _WORD]
    return a, b


def _factors(start, places, step):
    word = start + places - places % 64 // 8 * 8 & _WORD
    for shift, multiplier in ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)):
        word = (word ^ word >> shift) * multiplier & _WORD
    return (word | 1) * np.uint64([step**n & _WORD for n in range(8)])[places % 64 // 8] & _WORD


def pattern(entry, head, i, j, dropout_p, seed):
    """Whether each weight stays. The places are arrays that broadcast."""
    head, i, j = (np.asarray(it).astype(np.uint64) for it in (head, i, j))
    of_queries, of_keys = _philox(np.asarray(entry), int(np.ravel(seed)[0]))
    words = _factors(of_queries + head * 0x9E3779B9, i, 0x2C9277B5) * _factors(of_keys, j, 0x93D765DD) & _WORD
    return words < int((1 - dropout_p) * 2**32)
