"""Runs some of a stage's jobs, and prints each entry as a line of JSON.

Its arguments are the stage, the settings, and the first job's number and the step to the next.
"""

import json
import os
import re
import sys
import traceback
import types
import warnings

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Others need memory too.

import jax.numpy as jnp

from benchmarks.hardware.checks import failure
from benchmarks.hardware.stages import STAGES
from benchmarks.hardware.turns import turn


def run_jobs(jobs, first, step):
    """After a fault that spoils the GPU's context, it stops, for a new process to go on."""
    for number, (name, job) in list(enumerate(jobs.items()))[first::step]:
        _say({"starting": name, "number": number})
        try:
            for entry in job():
                _say(entry)
        except Exception as error:
            traceback.print_exc()
            _say(failure(name, error))
        _say({"finished": name})
        with turn(alone=False):
            (jnp.ones(1) + 1).block_until_ready()


def _say(entry):
    print(json.dumps(entry), flush=True)


def main(stage, given, first, step):
    # After a failed first check the portable backend would be timed under our name.
    warnings.filterwarnings("error", "jaxcompact: the kernels failed their first check")
    settings = types.SimpleNamespace(**json.loads(given))
    jobs = STAGES[stage].jobs(settings).items()
    run_jobs({k: job for k, job in jobs if re.search(settings.only, k)}, int(first), int(step))


if __name__ == "__main__":
    main(*sys.argv[1:])
