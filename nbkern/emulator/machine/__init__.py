"""The state of a running launch: threads, shared memory, barriers, and what is known to have happened before what."""
