"""Builds the sdist, and the wheel from that, as a release would."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest
from support.processes import ROOT

import nbkern
from nbkern import sources


def build(kind, source, destination):
    script = f"import setuptools.build_meta as backend; backend.build_{kind}({str(destination)!r})"
    subprocess.run([sys.executable, "-c", script], cwd=source, check=True)
    (built,) = destination.iterdir()
    return built


@pytest.fixture(scope="module")
def unpacked_wheel(tmp_path_factory):
    pytest.importorskip("setuptools", minversion="70.1")
    folder = tmp_path_factory.mktemp("distribution")
    copy = folder / "checkout"
    copy.mkdir()
    for name in ("nbkern", "ptx", "tests"):
        shutil.copytree(ROOT / name, copy / name)
    for name in ("setup.cfg", "pyproject.toml", "MANIFEST.in", "LICENSE", "README.md"):
        shutil.copy(ROOT / name, copy)
    with tarfile.open(build("sdist", copy, folder / "sdist")) as sdist:
        sdist.extraction_filter = getattr(tarfile, "data_filter", None)
        sdist.extractall(folder)
    with zipfile.ZipFile(build("wheel", folder / f"nbkern-{nbkern.__version__}", folder / "wheel")) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def names(folder, pattern="*"):
    return {path.relative_to(folder).as_posix() for path in folder.rglob(pattern) if path.is_file()}


def test_the_wheel_holds_the_package_with_its_ptx_and_nothing_else(unpacked_wheel):
    metadata = unpacked_wheel / f"nbkern-{nbkern.__version__}.dist-info"
    assert set(unpacked_wheel.iterdir()) == {unpacked_wheel / "nbkern", metadata}
    ptx = {f"ptx/{name}" for name in names(ROOT / "ptx", "*.ptx")}
    assert ptx
    assert names(unpacked_wheel / "nbkern") == names(ROOT / "nbkern", "*.py") | ptx | {"py.typed"}
    assert names(metadata, "LICENSE")
    assert "nbkern = nbkern.cli:main" in (metadata / "entry_points.txt").read_text()


def test_the_wheel_finds_its_ptx_and_shares_the_checkouts_cache(unpacked_wheel, tmp_path):
    script = "from nbkern import sources; print(sources.ptx_folder()); print(sources.digest())"
    environment = {**os.environ, "PYTHONPATH": str(unpacked_wheel)}
    output = subprocess.check_output([sys.executable, "-B", "-c", script], cwd=tmp_path, env=environment, text=True)
    assert output.splitlines() == [str(unpacked_wheel / "nbkern" / "ptx"), sources.digest()]
