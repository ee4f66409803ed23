"""Small programs that show what MPS does, a module for each topic, written as those of `probes`."""
