"""Bad input gets a clear error, and changes nothing."""

import numpy as np
import pytest
from support.arrays import Guarded, uninitialised

ELSEWHERE = r"nbkern\.to_host.*cupy\.from_dlpack"


@pytest.mark.parametrize(
    ("statement", "error", "message"),
    [
        ("x + x.T", ValueError, r"do not broadcast.*\(3, 4\).*\(4, 3\)"),
        ("x[0] += x", ValueError, r"out has shape \(4,\)"),
        ("x[0] = x", ValueError, r"shape \(3, 4\) does not broadcast"),
        ("x[[0, 3]]", IndexError, "index 3 is out of bounds"),
        ("x[np.array([-4])]", IndexError, "index -4 is out of bounds"),
        ("x[0, 0][[0]]", IndexError, "too many indices"),
        ("x[x]", TypeError, "arrays of integers"),
        ("x[[True, False, True]]", TypeError, "numpy.where"),
        ("x[[0, 1]] = 0", TypeError, "to read it"),
        ("x[:] = 2j", TypeError, "imaginary"),
        ("x[:] = None", TypeError, "NoneType"),
        ("x == None", TypeError, "is None"),
        ("x + 'a'", TypeError, "str"),
        ("x * 2j", TypeError, "only real numbers"),
        ("x & x", TypeError, "bitwise_and"),
        ("n += 0.5", TypeError, "Cannot cast"),
        ("n += 300", OverflowError, "300 is out of bounds for int8"),
        ("n[0] = 300", OverflowError, "300"),
        ("n[:2] = [1, 300]", OverflowError, "300"),
        ("n **= -1", ValueError, "negative"),
        ("x.sum(2)", np.exceptions.AxisError, "out of bounds"),
        ("x.sum((0, 0))", ValueError, "repeated axis"),
        ("x.sum(1.0)", TypeError, "axis is 1.0"),
        ("x.argmax((0, 1))", TypeError, "None or an integer"),
        ("x[:0].max()", ValueError, "no element"),
        ("x.sum(1, out=x[0])", ValueError, "out has shape"),
        ("np.concatenate([x, x.T])", ValueError, "differ only in axis 0"),
        ("np.concatenate([x[0]], out=n)", TypeError, "same_kind"),
        ("huge.sum()", ValueError, "the most"),
        ("huge + 1", ValueError, "the most"),
        ("np.sort(x)", TypeError, f"numpy.sort.*{ELSEWHERE}"),
        ("np.zeros_like(x)", TypeError, rf"{ELSEWHERE}.*nbkern\.zeros\(x\.shape"),
        ("np.einsum('ij->i', x, order='F')", TypeError, f"order=.*{ELSEWHERE}"),
        ("np.where(x)", TypeError, ELSEWHERE),
        ("np.nextafter(x, 1)", TypeError, ELSEWHERE),
        ("np.add.accumulate(x)", TypeError, ELSEWHERE),
        ("np.add(x, 1, out=x, where=False)", TypeError, "where="),
        ("np.sum(x, where=False)", TypeError, ELSEWHERE),
        ("np.sum(x, 0, np.float64)", TypeError, ELSEWHERE),
    ],
)
def test_a_refusal_changes_nothing(device, statement, error, message):
    x, n = Guarded.holding(np.ones((3, 4), np.float32)), Guarded.holding(np.ones(4, np.int8))
    with pytest.raises(error, match=message):
        exec(statement, {"np": np, "x": x.array, "n": n.array, "huge": uninitialised((2**30, 2**30), (0, 0), "int8")})
    x.assert_untouched()
    n.assert_untouched()
