"""`Stage`: one phase of a run, with its device and its precision."""

from .stage import Stage as Stage
