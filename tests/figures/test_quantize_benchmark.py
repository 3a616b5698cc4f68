import pytest


@pytest.mark.parametrize("target", ["e4m3", pytest.param("e5m2", marks=pytest.mark.full)])
def test_results_in_fp8_are_checked_at_a_small_size(on_cpu, monkeypatch, target):
    from benchmarks import harness, quantize, timing

    monkeypatch.setattr(timing, "fastest", lambda *_: None)
    assert harness.run([quantize.case((8, 256), (1, 128), target=target)], seconds=1e-3) == 0
