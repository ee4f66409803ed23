"""What a new Python runs first. This folder goes on `PYTHONPATH`, so it holds nothing else."""
