"""Races: two uses of the same bytes, one of them a write, with nothing to order them.

`order` knows what comes before what, and `history` who used which bytes. `watcher` feeds both.
"""
