"""Functions of arrays' elements, and reductions along their axes."""
