import pytest
from support.ranks import Ranks


def _ranks(request, *shape):
    if not pytest.importorskip("torch").distributed.is_available():
        pytest.skip("this PyTorch has no torch.distributed")
    ranks = Ranks(shape, "gpu" if request.config.getoption("--gpu") else "emulator")
    request.addfinalizer(ranks.stop)
    return ranks


@pytest.fixture(scope="session")
def mesh(request):
    return _ranks(request, 2)


@pytest.fixture(scope="session")
def square(request):
    return _ranks(request, 2, 2)
