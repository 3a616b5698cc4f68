"""Runs PTX on the CPU, and turns hangs and races into reports. It knows no kernel."""

from nbkern.emulator.faults import Fault, TooMuchWork, UnsupportedPtx
from nbkern.emulator.memory import Memory
from nbkern.emulator.module import Module
from nbkern.emulator.tensor_map import encode_tensor_map
from nbkern.emulator.workload import check_time_limit, estimate_seconds

__all__ = [
    "Fault",
    "Memory",
    "Module",
    "TooMuchWork",
    "UnsupportedPtx",
    "check_time_limit",
    "encode_tensor_map",
    "estimate_seconds",
]
