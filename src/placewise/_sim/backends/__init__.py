"""The kinds of GPU that can be simulated, a package each."""
