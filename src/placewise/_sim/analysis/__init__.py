"""What a run finds out: placement errors, transfers, syncs and memory."""
