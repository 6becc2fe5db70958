"""Starting Ray or joining it, for `manta serve` and `manta score`."""
