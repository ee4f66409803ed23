"""What CUDA refuses: tables, and pure functions from a call to a verdict."""
