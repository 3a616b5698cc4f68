"""The public functions. Each validates its arguments and plans its launches, as a pure function."""
