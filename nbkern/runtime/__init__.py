"""Devices, their memory and streams, and the arrays of each framework. Nothing here knows a kernel."""
