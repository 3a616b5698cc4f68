"""From PTX text to a flat list of statements. Nothing here knows what an instruction does, but for branches and calls."""
