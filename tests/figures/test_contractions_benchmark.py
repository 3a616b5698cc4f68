import pytest


@pytest.mark.full
def test_each_contraction_is_right_at_a_small_size(on_cpu):
    from benchmarks import contractions, harness

    small = [(*it[:2], tuple(min(size // 16 + 2, 8) for size in it[2])) for it in contractions.CONTRACTIONS]
    assert len(small) == 20
    assert harness.run((contractions.case(*it) for it in small), seconds=1e-3, mean_target=1.3, least_target=0.95) == 0
