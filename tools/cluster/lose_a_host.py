"""Run `sample` on Dask and on MPI across separate hosts, and lose one host in mid-run.

The hosts are network namespaces that this script makes and removes. It needs root, iproute2 and
MPICH, which `tools/install-programs` installs:

    tools/uv run --group cluster python tools/cluster/lose_a_host.py
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from scipy import stats

import sequince_ns

BIN, NETWORK = Path(sys.executable).parent, "10.213.0"
HOSTS = {f"sequince-{os.getpid()}-{k}": f"{NETWORK}.{k}" for k in (1, 2, 3)}
HEAD, *WORKERS = HOSTS
SWITCH = f"sequince-{os.getpid()}-switch"


def log_likelihood(x):
    time.sleep(0.004)
    return -0.5 * x @ x


def fit(likelihood, **options):
    prior = [stats.uniform(-10, 20)] * 3
    result = sequince_ns.sample(likelihood, prior, seed=0, num_particles=200, **options)
    return f"{result.log_evidence!r} in {result.num_likelihood_calls} calls"


def job(engine, folder):
    if engine == "dask":
        from distributed import Client

        pool = Client(f"{HOSTS[HEAD]}:8786", timeout=120)
        pool.wait_for_workers(len(WORKERS))
    else:
        from mpi4py.futures import MPIPoolExecutor

        pool = MPIPoolExecutor()
    with pool:
        print(fit(log_likelihood, pool=pool, checkpoint=folder), flush=True)


def on(host, *command, **options):
    return subprocess.Popen(["ip", "netns", "exec", host, *map(str, command)], text=True, **options)


def ip(command):
    return subprocess.run(
        ["ip", *command.split()], check=True, capture_output=True, text=True
    ).stdout


def kill(host):
    for pid in ip(f"netns pids {host}").split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)


@contextlib.contextmanager
def network():
    """Each host has a cable to a switch, which delays every frame."""
    with contextlib.ExitStack() as stack:
        for host in SWITCH, *HOSTS:
            ip(f"netns add {host}")
            stack.callback(ip, f"netns delete {host}")
            ip(f"-n {host} link set lo up")
        for host in SWITCH, *HOSTS:
            stack.callback(kill, host)
        ip(f"-n {SWITCH} link add bridge0 type bridge")
        ip(f"-n {SWITCH} link set bridge0 up")
        for k, host in enumerate(HOSTS):
            cable = Path(__file__).with_name("cable.py")
            on(
                SWITCH, sys.executable, cable, f"near{k}", "far", stdout=subprocess.PIPE
            ).stdout.readline()
            ip(f"-n {SWITCH} link set far netns {host} name eth0")
            ip(f"-n {SWITCH} link set near{k} master bridge0 up")
        for host, address in HOSTS.items():
            ip(f"-n {host} address add {address}/24 dev eth0")
            ip(f"-n {host} link set eth0 up")
        yield


def lose_a_host(process, folder):
    while len(list(folder.glob("segment-*"))) < 2:
        if process.poll() is not None:
            sys.exit("The job ended before a host could be lost.")
        time.sleep(0.1)
    kill(WORKERS[-1])
    return process.communicate()[0].strip()


def with_dask(folder):
    scheduler, quiet = f"{HOSTS[HEAD]}:8786", {"stderr": subprocess.DEVNULL}
    alone = ["--no-dashboard", "--dashboard-address"]
    on(HEAD, BIN / "dask", "scheduler", "--host", HOSTS[HEAD], *alone, f"{HOSTS[HEAD]}:0", **quiet)
    for host in WORKERS:
        own = ["--host", HOSTS[host], "--nthreads", 2, "--no-nanny", *alone, f"{HOSTS[host]}:0"]
        on(host, BIN / "dask", "worker", scheduler, *own, **quiet)
    process = on(HEAD, sys.executable, __file__, "dask", folder, stdout=subprocess.PIPE)
    return lose_a_host(process, folder)


def with_mpi(folder):
    # In place of ssh, which is called as `ssh -x HOST COMMAND`.
    login = folder.with_name("login")
    cases = "".join(f"{address}) host={host};; " for host, address in HOSTS.items())
    login.write_text(
        f'#!/bin/sh\ncase $2 in {cases}esac\nshift 2\nip netns exec $host sh -c "$*"\n'
    )
    login.chmod(0o755)

    def start(hosts):
        launch = ["-launcher", "ssh", "-launcher-exec", login, "-localhost", HOSTS[HEAD]]
        places = ["-hosts", ",".join(HOSTS[host] for host in hosts), "-n", len(hosts)]
        program = [sys.executable, "-m", "mpi4py.futures", __file__, "mpi", folder]
        over_tcp = os.environ | {
            "MPIR_CVAR_NOLOCAL": "1",
            "FI_PROVIDER": "tcp",
            "UCX_TLS": "tcp,self",
        }
        return on(HEAD, "mpiexec", *launch, *places, *program, stdout=subprocess.PIPE, env=over_tcp)

    first = start(HOSTS)
    lose_a_host(first, folder)
    print(f"The MPI job ended with status {first.returncode}, and is submitted again.")
    return start(list(HOSTS)[:-1]).communicate()[0].strip()


def main(*engines):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    expected = fit(lambda x: -0.5 * x @ x)
    for engine in engines or ("dask", "mpi"):
        with tempfile.TemporaryDirectory() as folder, network():
            found = {"dask": with_dask, "mpi": with_mpi}[engine](Path(folder) / "run")
        print(f"{engine}: {found}; with no pool: {expected}")
        if found != expected:
            sys.exit(1)


if __name__ == "__main__":
    (job if len(sys.argv) == 3 else main)(*sys.argv[1:])
