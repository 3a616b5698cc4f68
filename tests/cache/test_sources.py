import shutil

import pytest

from nbkern import sources


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    root = tmp_path / "checkout"
    for name in ("nbkern/tile/ring.py", "nbkern/runtime/driver.py", "nbkern/toolchain.py", "ptx/tma.ptx"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("raise SystemExit")
    monkeypatch.setattr(sources, "PACKAGE", root / "nbkern")
    return root


def test_an_installed_copy_has_the_checkouts_digest(checkout, tmp_path, monkeypatch):
    assert sources.ptx_folder() == checkout / "ptx"
    expected = sources.digest()
    installed = shutil.copytree(checkout / "nbkern", tmp_path / "site" / "nbkern")
    shutil.copytree(checkout / "ptx", installed / "ptx")
    monkeypatch.setattr(sources, "PACKAGE", installed)
    assert sources.ptx_folder() == installed / "ptx"
    assert sources.digest() == expected


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("nbkern/tile/ring.py", True),
        ("nbkern/tile/new.py", True),
        ("nbkern/tile/runtime.py", True),
        ("nbkern/toolchain.py", True),
        ("ptx/tma.ptx", True),
        ("nbkern/runtime/driver.py", False),
        ("nbkern/tile/ring.pyc", False),
    ],
)
def test_an_edit_counts_if_it_can_reach_a_kernel(checkout, name, counts):
    before = sources.digest()
    (checkout / name).write_text("edited")
    assert (sources.digest() != before) == counts


def test_a_rename_counts(checkout):
    before = sources.digest()
    (checkout / "ptx/tma.ptx").rename(checkout / "ptx/copy.ptx")
    assert sources.digest() != before
