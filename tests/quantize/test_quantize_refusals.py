import numpy as np
import pytest
from support.arrays import Guarded
from support.quantize import E4M3

import nbkern

X = np.ones((4, 8), np.float32)
BAD = {
    "integers": (TypeError, "x has dtype int32", {"x": X.astype(np.int32)}),
    "already FP8": (TypeError, "x has dtype float8_e4m3fn", {"x": X.astype(E4M3)}),
    "wide target": (TypeError, "dtype is float16; it must be float8_e4m3fn", {"dtype": np.float16}),
    "unknown target": (TypeError, "dtype is 'fp8'", {"dtype": "fp8"}),
    "other target": (TypeError, "out has dtype float8_e4m3fn; the result has int8", {"dtype": np.int8}),
    "other shape": (ValueError, r"out has shape \(4, 8\)", {"x": X.T}),
    "pair": (TypeError, "out is a tuple", {"out": (X, X)}),
    "vector": (ValueError, "a block needs two axes", {"x": X[0], "block": (1, 8), "out": None}),
    "long axis": (ValueError, "no axis may be longer", {"x": np.broadcast_to(X[0, 0], 2**31), "out": None}),
} | {
    f"block {block}": (ValueError, "block is .* each a positive integer or None", {"block": block})
    for block in (128, (128,), (1, 1, 1), (0, 8), (1, -1), (1, 8.0), (True, 8), "18", {1, 8})
}


@pytest.mark.parametrize(("error", "message", "changes"), BAD.values(), ids=BAD)
def test_a_bad_call_is_refused_and_changes_nothing(device, error, message, changes):
    out = Guarded(X.shape, E4M3)
    with pytest.raises(error, match=message):
        nbkern.quantize(**{"x": X, "dtype": E4M3, "out": out.array} | changes)
    out.assert_untouched()
