"""Two products with an activation between them, in one kernel."""
