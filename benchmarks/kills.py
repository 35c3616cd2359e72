"""Kill a run with a state at random moments, and check that no row is lost or counted twice.

    python -m benchmarks.kills --kills 200

Most runs are fed by a sender that, like a queue, resends whatever has not been acknowledged and a few rows more. Some
of its rows come late and some are corrections. Every fifth run reads a file instead. After each kill the state must
equal one clean run of some whole number of the messages, no fewer than were answered.
"""

import argparse
import collections
import contextlib
import json
import multiprocessing
import os
import random
import sqlite3
import sys
import tempfile
import threading
import time
from pathlib import Path

from polars.testing import assert_frame_equal

import seqbayes as sb
from seqbayes.cli import main

SCENARIO = """
[data]
key = "sensor"
time = "t"
id = "id"
[prior]
x = "Normal(mean=0, sd=2)"
[[predict]]
x = "RandomWalk(sd=0.2)"
[[update]]
value = "y"
dist = "Normal(mean=x, sd=1)"
[report]
message = "number"
[[alert]]
name = "high"
when = "mean(x) > 0.5"
clear = "mean(x) < -0.5"
"""
PER_RUN = 100  # new messages on offer to each run
FEEDING_SECONDS = 0.4
# Each run is a process of its own, forked from one that has done the importing.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["seqbayes.cli.watch", "polars.testing"])


def messages(count, rng):
    """Simulated rows, numbered from 1. A correction takes an id that is too old to be resent."""
    rows = []
    for number in range(1, count + 1):
        corrects = number > 4 * PER_RUN and rng.random() < 0.05
        name = rng.randrange(1, number - 3 * PER_RUN) if corrects else number
        name = number if any(row["id"] == name for row in rows[-3 * PER_RUN :]) else name
        late = rng.randrange(100) if rng.random() < 0.05 else 0
        rows.append(
            {"number": number, "id": name, "sensor": f"s{rng.randrange(20)}", "t": number - late, "y": rng.gauss()}
        )
    return rows


def as_they_stand(rows):
    return list({row["id"]: row for row in rows}.values())


def as_text(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def feed(pipe, rows):
    with contextlib.suppress(OSError, ValueError):
        for start in range(0, len(rows), 4):
            os.write(pipe.fileno(), as_text(rows[start : start + 4]).encode())
            time.sleep(4 * FEEDING_SECONDS / len(rows))


def has_content(path):
    with contextlib.suppress(FileNotFoundError):
        return path.stat().st_size > 0


def command_line(folder, data, pipe):
    os.chdir(folder)
    sys.argv = ["seqbayes", "run", "model.toml", "--state", "state.db", "--format", "jsonl", "--data", data]
    with os.fdopen(pipe.fileno(), closefd=False) as sys.stdin, Path("answers").open("w") as sys.stdout:
        main()


def run_and_kill(folder, data, rows, rng):
    """The highest message that was answered, and whether the run was still alive to be killed."""
    (folder / "answers").write_text("")
    reading, writing = PROCESSES.Pipe(duplex=False)
    run = PROCESSES.Process(target=command_line, args=(folder, data, reading))
    run.start()
    reading.close()
    os.write(writing.fileno(), as_text(rows[:40]).encode())
    # The clock starts at the first write or at the first answer, so that kills fall late as well as early.
    sign = folder / rng.choice(["state.db-journal", "answers", "answers"])
    while not has_content(sign) and run.is_alive():
        time.sleep(0.001)
    sender = threading.Thread(target=feed, args=(writing, rows[40:]))
    sender.start()
    time.sleep(rng.uniform(0, FEEDING_SECONDS if data == "-" else FEEDING_SECONDS / 5))
    run.kill()
    run.join()
    sender.join()
    writing.close()
    if run.exitcode > 0:
        raise RuntimeError(f"the run failed with exit code {run.exitcode}")
    whole_lines = (folder / "answers").read_text().split("\n")[:-1]
    return max((int(json.loads(line)["message"]) for line in whole_lines), default=0), run.exitcode != 0


def check(folder, scenario, rows, answered):
    """How many messages the state holds, once it is shown to be a clean run of just those."""
    with contextlib.closing(sqlite3.connect(folder / "state.db")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    with sb.Monitor(scenario, folder / "state.db") as monitor:
        latest = monitor.latest()
    with contextlib.closing(sqlite3.connect(folder / "state.db")) as database:
        stored = [int(json.loads(cells)["number"]) for (cells,) in database.execute("SELECT cells FROM rows")]
    held = max(stored, default=0)
    assert held >= answered, f"message {answered} was answered, but the state stops at {held}"
    expected = as_they_stand(rows[:held])
    assert sorted(stored) == sorted(row["number"] for row in expected)
    if held:
        assert_frame_equal(latest, scenario.run(expected, latest=True).table, rel_tol=1e-9, abs_tol=1e-12)
    return held


def survive(folder, kills, seed):
    """Counts of what happened. Any loss or doubling raises."""
    rng, counts, held, acknowledged = random.Random(seed), collections.Counter(), 0, 0
    rows = messages(2 * PER_RUN * (kills + 1), rng)
    (folder / "model.toml").write_text(SCENARIO)
    scenario, journal = sb.Scenario.load(folder / "model.toml"), folder / "state.db-journal"
    while counts["kills"] < kills:
        if counts["runs"] % 5 == 2:
            (folder / "rows.jsonl").write_text(as_text(as_they_stand(rows[: held + PER_RUN])))
            answered, killed = run_and_kill(folder, "rows.jsonl", [], rng)
        else:
            answered, killed = run_and_kill(
                folder, "-", rows[max(acknowledged - 10, held - 20, 0) : held + PER_RUN], rng
            )
        # Between transactions, the journal's header is zeroed.
        counts.update(runs=1, kills=killed, mid_transaction=journal.exists() and any(journal.read_bytes()[:28]))
        acknowledged = max(acknowledged, answered)
        held = check(folder, scenario, rows, acknowledged)
        journal.unlink(missing_ok=True)  # spent by now, and the next run's first write is known by its return
    return {name: int(count) for name, count in counts.items()} | {"messages": held}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print("Nothing was lost or doubled:", survive(Path(scratch), arguments.kills, arguments.seed))
