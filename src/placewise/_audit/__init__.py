"""Finding a package's device bugs with a program that runs on the CPU, such as its tests.

The program's process only looks on: `watcher` sees each call into the package, and `auditor`
chooses some. For those, `fork` makes a copy of the process that `isolation` cuts off from the
world. There `replay` starts a simulation, `moving` puts the arguments on a GPU, and `blame` says
which errors are the package's. `results` adds up the answers, and `conclusion` reports them.
"""
