"""Families of operations are imported at their first use, one at a time.

Some use each other's modules. Python locks a module before its package, so two threads that met there could deadlock.
"""

import os
import threading

importing = threading.RLock()
os.register_at_fork(before=importing.acquire, after_in_parent=importing.release, after_in_child=importing.release)
