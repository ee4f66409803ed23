"""What one run shows: placement errors, transfers, waits and memory, and their renderings.

`entries`, `merging`, `terminal`, `page`, `chart`, `wording` and `destination` import no torch,
since the process that writes a report may never have loaded it.
"""
