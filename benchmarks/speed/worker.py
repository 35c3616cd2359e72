"""Time one job in this process, which may be a peer's environment, and print the result as JSON."""

import importlib
import json
import statistics
import sys
import time

import numpy as np


def main(side, work, path, repeats, clock):
    with np.load(path) as saved:
        data = {name: array if array.ndim else array.item() for name, array in saved.items()}
    job = getattr(importlib.import_module(f"benchmarks.speed.{side}"), work)(**data)
    log_evidence, now, seconds = float(job()), getattr(time, clock), []  # This first run warms up.
    for _ in range(int(repeats)):
        start = now()
        job()
        seconds.append(now() - start)
    print(json.dumps({"seconds": statistics.median(seconds), "log_evidence": log_evidence}))


if __name__ == "__main__":
    main(*sys.argv[1:])
