"""`Stage`: one phase of a run, with its device and its precision."""
