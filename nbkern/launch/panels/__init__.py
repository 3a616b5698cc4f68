"""Calls on host arrays that go through the device in panels.

A config applies to each panel. If `out` overlaps an input on the host, in memory or as two maps of one file, the result
is made in host memory and copied at the end. If it does so on the device, the call is not cut.
"""
