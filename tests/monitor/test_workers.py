import os
import pickle
import signal
import socket
import sys
from pathlib import Path

import distributed
import psutil
import pytest
from fleet_examples import SENSORS, assert_same, csv_text, json_lines, readings

from seqbayes.errors import DataError
from seqbayes.monitor import cluster as clusters
from seqbayes.monitor import workers

FILE = ("--data", "data.csv")


@pytest.fixture(scope="module")
def cluster():
    with clusters.local_cluster(2) as started:
        yield started


@pytest.fixture(autouse=True)
def _files(tmp_path):
    (tmp_path / "model.toml").write_text(SENSORS)
    (tmp_path / "data.csv").write_text(csv_text(readings(40, sensors=10)))


def test_the_cluster_listens_on_loopback_alone(cluster):
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    listening = [each for process in processes for each in process.net_connections() if each.status == "LISTEN"]
    assert {each.laddr.ip for each in listening} == {"127.0.0.1"}


@pytest.mark.parametrize("options", [(), ("--latest", "--belief", "particle"), ("--smooth",), ("--forecast", "2")])
def test_workers_give_the_same_rows(command, cluster, options):
    assert_same(command(*FILE, *options, "--cluster", cluster.scheduler_address).rows, command(*FILE, *options).rows)


def test_workers_go_on_from_a_state(command, cluster):
    options = (*FILE, "--state", "s.db", "--cluster", cluster.scheduler_address)
    command(*options)
    Path("data.csv").write_text(csv_text(readings(55, sensors=10)))
    assert_same(command(*options).rows, [row for row in command(*FILE).rows if row["time"] >= 40])


def test_an_error_in_a_worker_reads_as_it_would_alone(command, cluster):
    Path("model.toml").write_text(SENSORS.replace("RandomWalk(sd=0.5)", "RandomWalk(sd=0)").replace("sd=1", "sd=0"))
    alone, shared = command(*FILE), command(*FILE, "--cluster", cluster.scheduler_address)
    assert (shared.code, shared.err) == (2, alone.err)
    assert "data.csv, line 12" in alone.err


def test_a_worker_killed_in_the_middle_of_a_task_loses_nothing(command, cluster, tmp_path):
    marker = tmp_path / "killed"

    def arm(dask_worker):
        def transition(key, start, finish, **_):
            if finish == "executing" and not marker.exists():
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)

        dask_worker.plugins["saboteur"] = type("Saboteur", (), {"transition": staticmethod(transition)})

    with distributed.Client(cluster, set_as_default=False) as client:
        client.run(arm)
    assert_same(command(*FILE, "--cluster", cluster.scheduler_address).rows, command(*FILE).rows)
    assert marker.exists()


def test_workers_of_another_version_are_refused(command, cluster, monkeypatch):
    monkeypatch.setattr(clusters, "stamp", os.getpid)  # which differs in each worker
    done = command(*FILE, "--cluster", cluster.scheduler_address)
    assert (done.code, done.rows) == (2, [])
    assert "the worker at tcp://127.0.0.1" in done.err
    assert "version" in done.err


def test_a_worker_that_joins_later_checks_its_own_version():
    assert "version" in str(pickle.loads(workers._work("another", b"", False, False, False)))


def test_a_cluster_that_loses_all_its_workers_is_given_up_on(tmp_path, monkeypatch):
    monkeypatch.setattr(clusters, "_CONNECT_SECONDS", 0.3)
    monkeypatch.setattr(clusters, "_WORKER_SECONDS", 0.1)
    with (
        clusters.local_cluster(0) as empty,
        distributed.Client(empty, set_as_default=False) as client,
        pytest.raises(DataError, match="could not finish"),
    ):
        workers._result(client.submit(abs, 1))


def test_ctrl_c_reaches_the_run_and_not_its_workers(start):
    process = start("--data", "-", "--format", "jsonl", "--workers", "1", process_group=0)
    print(*json_lines(readings(3)), sep="", end="", file=process.stdin, flush=True)
    assert all(process.stdout.readline() for _ in range(3))
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    assert (process.wait(60), process.stderr.read()) == (0, "")


@pytest.mark.parametrize("port", ["closed", "silent"])
def test_an_address_with_no_scheduler_is_named(command, monkeypatch, port):
    monkeypatch.setattr(clusters, "_CONNECT_SECONDS", 0.3)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        if port == "silent":
            ours.listen()
        address = f"tcp://127.0.0.1:{ours.getsockname()[1]}"
        done = command(*FILE, "--cluster", address)
    assert done.code == 2
    assert f"the cluster at {address} cannot be used" in done.err


def test_a_missing_extra_gets_a_hint(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    done = command(*FILE, "--workers", "2")
    assert done.code == 2
    assert "seqbayes[cluster]" in done.err
