"""The emulator's speed and memory on fp16 matmul, with every check on. It needs no GPU."""

import argparse
import platform
import resource
import statistics
import time

import numpy as np

import nbkern

TARGET_SECONDS, TARGET_MIB = 3.0, 1024
SHAPES = {"256³": (256, 256, 256), "ten times K": (256, 2560, 256), "ten times M": (2560, 256, 256)}  # M, K, N
REPEATS = 3


def measure(m: int, k: int, n: int, sms: int, config: nbkern.GemmConfig | None) -> tuple[float, float]:
    """Seconds for the first call, which decodes the PTX, and for later ones."""
    generator = np.random.default_rng(0)
    a, b = (generator.standard_normal(shape).astype(np.float16) for shape in ((m, k), (k, n)))
    seconds = []
    with nbkern.options(device="emulator", arch="sm90", sms=sms):
        nbkern.explain(nbkern.matmul, a, b, config=config)  # compiles
        for _ in range(1 + REPEATS):
            start = time.perf_counter()
            result = nbkern.matmul(a, b, config=config)
            seconds.append(time.perf_counter() - start)
    np.testing.assert_allclose(result, a.astype(float) @ b.astype(float), rtol=2**-10, atol=2**-10)
    return seconds[0], statistics.median(seconds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sms", type=int, default=132, help="of the emulated card")
    sms = parser.parse_args().sms
    print(f"{platform.machine()}, Python {platform.python_version()}, NumPy {np.__version__}, {sms} emulated SMs")
    first, base = measure(*SHAPES["256³"], sms, None)
    mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"256³: {first:.2f} s at first, then {base:.2f} s (target {TARGET_SECONDS:g} s)")
    print(f"peak memory of the process: {mib:.0f} MiB (target {TARGET_MIB} MiB)")
    with nbkern.options(device="emulator", arch="sm90", sms=sms):
        config = nbkern.explain(nbkern.matmul, *[np.zeros((256, 256), np.float16)] * 2).config
    for name, shape in list(SHAPES.items())[1:]:
        _, seconds = measure(*shape, sms, config)
        print(f"{name}, the same kernel: {seconds:.2f} s, {seconds / base:.1f} times as long")


if __name__ == "__main__":
    main()
