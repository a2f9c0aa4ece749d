"""The command that makes the most of a short turn on a GPU.

__main__    runs the stages in order, and reports
stages      what each stage does, in which run, and by when
supervisor  runs a stage's jobs in other processes, so that a crash or a hang loses one job
worker      is such a process
turns       gives a worker the device to itself while it times
checks      calls that must give NumPy's results
stress      checks that need real timing or real addresses
programs    checks that pytest or compute-sanitizer makes
workloads   the calls to time
races       times them beside CUB, jnp and a copy
cub         builds and calls cub.cu
"""
