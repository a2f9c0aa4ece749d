"""The stages, the most valuable first.

A job is a function that yields entries: checks, timings, or a description of the machine. Making
the list of jobs costs nothing, so a new process can pick up after one that has died.
"""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.hardware import checks, programs, races, stress


class Stage(NamedTuple):
    jobs: Callable  # of the settings; it gives a dict of jobs by name
    run: int  # the run of the command that it belongs to
    seconds: float  # its share of that run's default limit
    times: bool = False  # Then running out of time is no failure.
    races_cub: bool = False  # Then it waits for nvcc, so a run starts with another stage.
    processes: int = 1  # Preparing and compiling take longer than running, so they share the cores.
    job_seconds: float = 60  # A job that takes longer is taken to hang.


_RACERS = 10  # Each holds a few GB on the GPU.

# Together the runs leave room in half an hour for starting a machine.
STAGES = {
    "defaults": Stage(checks.jobs, 1, 110, processes=8),
    "headline": Stage(races.headline, 1, 180, times=True, races_cub=True, processes=_RACERS),
    "repeats": Stage(stress.repeat_jobs, 1, 80, processes=9),
    "algorithms": Stage(races.algorithms, 1, 140, times=True, races_cub=True, processes=_RACERS),
    "views": Stage(stress.view_jobs, 2, 50, processes=4),
    "suite": Stage(programs.suite_jobs, 2, 240, processes=2, job_seconds=600),
    "grouping": Stage(races.groupings, 2, 110, times=True, races_cub=True, processes=_RACERS),
    "sanitizer": Stage(programs.sanitizer_jobs, 2, 110, processes=2, job_seconds=600),
    "tiles": Stage(races.tunings, 3, 150, times=True, processes=_RACERS),
    "shapes": Stage(races.other_shapes, 3, 150, times=True, processes=_RACERS),
    "lengths": Stage(races.other_lengths, 3, 120, times=True, races_cub=True, processes=_RACERS),
}
