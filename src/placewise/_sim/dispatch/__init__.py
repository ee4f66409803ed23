"""The way of one torch call, from the function mode to a CPU kernel."""
