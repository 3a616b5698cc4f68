"""Each page's Python blocks run in order, in an empty folder, and each can use what the earlier ones made."""

import re

import pytest
from support.manual import PAGES, blocks_of

QUICK = {"README.md", "arrays.md", "elementwise.md", "graphs.md", "kernels.md", "matmul.md", "fusion.md"}
OPTIONAL = {"torch", "transformers", "cupy", "dask", "matplotlib"}


def runs():
    for page in filter(blocks_of, PAGES):
        yield pytest.param(page, False, id=page.name, marks=[] if page.name in QUICK else [pytest.mark.full])
        if any(block.needs_gpu for block in blocks_of(page)):
            yield pytest.param(page, True, id=f"{page.name}-gpu", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("page", "with_gpu_blocks"), list(runs()))
def test_a_page_s_code_runs(device, tmp_path, monkeypatch, page, with_gpu_blocks):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NBKERN_DEVICE", device)  # for PyTorch's own threads
    names = {"__name__": "manual"}
    for block in blocks_of(page):
        if with_gpu_blocks or not block.needs_gpu:
            for package in block.packages & OPTIONAL:
                pytest.importorskip(package)
            exec(block.code, names)
    assert "nbkern" in names
    made = {path.name for path in tmp_path.glob("*.png")}
    assert page.name != "pictures.md" or made == set(re.findall(r"\(images/(.+?)\)", page.read_text()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_python_block_escapes_and_each_image_exists(page):
    text = page.read_text()
    assert len(re.findall(r"(?i)^ *(?:```|~~~) *py", text, re.MULTILINE)) == len(blocks_of(page))
    assert all((page.parent / image).is_file() for image in re.findall(r"!\[.*?\]\((.+?)\)", text))
