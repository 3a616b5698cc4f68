"""From PTX text to a flat list of statements. Of what instructions do, it knows only branches and calls."""
