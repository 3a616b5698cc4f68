import runpy
from pathlib import Path


def test_the_same_function_clusters_host_and_device_arrays(device, capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "k_means.py"), run_name="__main__")
    assert "agree" in capsys.readouterr().out
