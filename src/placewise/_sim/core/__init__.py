"""The simulated machine, the device of each tensor, and how a call is refused."""
