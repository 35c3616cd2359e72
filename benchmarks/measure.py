"""What the benchmarks share: measuring a job in a process of its own, and printing Markdown."""

import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

ROOT = Path(__file__).parent.parent
MAXRSS_PER_MB = 1e6 if sys.platform == "darwin" else 1e6 / 1024  # macOS counts bytes, Linux KiB.


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    output: str = ""
    log_evidence: float | None = None


def run_command(*command, cpu=False, **variables):
    """The time and peak memory of a whole process. The peak is never below this process's own, so keep that small."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT, env=os.environ | variables) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, command)
    seconds = usage.ru_utime + usage.ru_stime if cpu else time.perf_counter() - start
    return Cost(seconds, usage.ru_maxrss / MAXRSS_PER_MB, output)


def run_work(work, data, *, repeats, cpu, side="ours", python=sys.executable):
    """The median warm time of a job from speed/ours.py or speed/peers.py, with its process's peak memory."""
    with tempfile.TemporaryDirectory() as folder:
        path, clock = Path(folder, "data.npz"), "process_time" if cpu else "perf_counter"
        np.savez(path, **data)
        cost = run_command(python, "-m", "benchmarks.speed.worker", side, work, path, str(repeats), clock)
    return cost._replace(**json.loads(cost.output.splitlines()[-1]))


def parse_options(parser, names, repeats):
    """Add the options that every timing script has, and read the command line."""
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(names)}; all by default")
    parser.add_argument("--cpu", action="store_true", help="count CPU time, which is steadier on a busy machine")
    parser.add_argument("--repeats", type=int, default=repeats, help="how many runs each median is of")
    options = parser.parse_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"no such name: {', '.join(sorted(unknown))}. Choose from {', '.join(names)}.")
    options.names = options.names or list(names)
    return options


def conditions(options):
    """The hardware and the method, in a line."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    chip = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    return (
        f"{chip}, {os.cpu_count()} cores, {platform.system()}, Python {platform.python_version()}. "
        f"{'CPU' if options.cpu else 'Wall-clock'} time, median of {options.repeats}."
    )


def duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles):
    print()
    print_row(*titles)
    print("|" + "---|" * len(titles))
