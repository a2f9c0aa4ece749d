"""Runs a stage's jobs in worker processes. A crash or a hang loses only the job that caused it."""

import concurrent.futures
import contextlib
import json
import math
import os
import pathlib
import queue
import signal
import subprocess
import threading
import time

ROOT = pathlib.Path(__file__).parents[2]
_HANG, _LATE = "hung", "ran out of time"


def run_stage(name, stage, command, deadline, record):
    """Calls `record` with each entry as it comes. `deadline` is by time.monotonic."""
    lock, processes = threading.Lock(), min(stage.processes, os.cpu_count())

    def record_in_turn(entry):
        with lock:
            record(entry)

    def supervise(first):
        while first is not None:
            last, running, problem = _run_worker(
                [*command, str(first), str(processes)], deadline, stage.job_seconds, record_in_turn
            )
            # Timings may be left incomplete, but checks may not.
            if problem == _LATE:
                subject = f"{name}, from '{running}' on" if running else name
                passed = None if stage.times else False
                record_in_turn({"check": subject, "passed": passed, "detail": problem})
            elif problem and (running or last is None):
                record_in_turn({"check": running or name, "passed": False, "detail": problem})
            resume = problem not in (None, _LATE) and last is not None
            first = last + processes if resume else None

    with concurrent.futures.ThreadPoolExecutor(processes) as threads:
        list(threads.map(supervise, range(processes)))


def _run_worker(command, deadline, job_seconds, record):
    """The number of the last job begun, its name unless it finished, and what went wrong."""
    last = running = None
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    process = subprocess.Popen(command, cwd=ROOT, **options)
    lines = _in_a_queue(process.stdout)
    limit = min(deadline, time.monotonic() + job_seconds)
    left = lambda: max(limit - time.monotonic(), 0)
    try:
        while line := lines.get(timeout=left()):
            if not (line.startswith('{"') and line.endswith("}\n")):
                continue
            entry = json.loads(line)
            if "starting" in entry:
                last, running = entry["number"], entry["starting"]
                limit = min(deadline, time.monotonic() + job_seconds)
            elif "waiting" in entry:
                limit = min(
                    deadline, math.inf if entry["waiting"] else time.monotonic() + job_seconds
                )
            elif "finished" in entry:
                running = None
            else:
                record(entry)
        status = process.wait(left())
        return last, running, f"exited with {status}" if status else None
    except (queue.Empty, subprocess.TimeoutExpired):
        return last, running, _LATE if limit == deadline else _HANG
    finally:
        with contextlib.suppress(ProcessLookupError):  # Its own children go too.
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _in_a_queue(stream):
    """Its lines, and then an empty one. Unlike a pipe, a queue can be read with a timeout."""
    lines = queue.SimpleQueue()

    def read():
        with stream:
            for line in stream:
                lines.put(line)
        lines.put("")

    threading.Thread(target=read, daemon=True).start()
    return lines
