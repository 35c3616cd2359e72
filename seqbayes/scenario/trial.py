"""Try a job out on a few rows, to find its faults without the cost of running all of it."""

import numpy as np
import polars as pl

from seqbayes.filters.protocol import Batch
from seqbayes.scenario.execution import Job
from seqbayes.scenario.rows import Rows

_FIRST_ROWS = 20


def try_out(job: Job) -> tuple[Rows, pl.DataFrame]:
    """The rows that were tried, and their timeline. Any error is one that a full run would meet too."""
    rows, series = job.rows, job.series
    steps = series.steps
    for likelihood in steps.likelihoods if job.plan.source.data.on_bad == "stop" and not steps.rivals else ():
        with job.placing_errors():
            likelihood.refuse_impossible()
    counts = np.minimum(np.diff(rows.starts), _FIRST_ROWS) * (np.arange(len(rows.starts) - 1) == 0)
    if isinstance(series.priors, Batch):
        # A closed form is cheap to run, so go on to the first row on which a key leaves it.
        _, taken = series.priors.scan(steps, rows.starts, latest=True)
        for key in np.flatnonzero(taken < np.diff(rows.starts))[:1]:
            counts[key] = max(counts[key], taken[key] + 1)
    tried = rows.take(np.concatenate([rows.starts[key] + np.arange(counts[key]) for key in np.flatnonzero(counts)]))
    return tried, Job.prepare(job.plan, tried).run().table
