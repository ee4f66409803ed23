"""Finding a package's device bugs with a program that runs on the CPU, such as its tests.

The program's process only looks on: `watcher` sees each call into the package, `history` notes how
its objects came to be, and `auditor` chooses some calls. For each, `fork` makes a copy of the
process, in which `trials` decides what to try. Every trial is a `replay` in a further copy, which
`isolation` cuts off from the world: `moving` puts the arguments on a GPU, and `blame` says which
errors are the package's. `fixes` proposes edits, and `results` adds up the answers. All of them
read the package's text through `source` and `meaning`.
"""
