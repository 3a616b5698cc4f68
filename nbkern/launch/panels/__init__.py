"""Calls on host arrays that go through the device in panels."""
