import pytest


@pytest.mark.full
def test_each_list_is_right_at_a_small_size(on_cpu):
    from benchmarks import harness, lists

    assert harness.run(lists.cases(pairs=3, sides=(8, 24)), seconds=1e-3) == 0
