"""Helpers that all the tests share."""
