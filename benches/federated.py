"""Times allreduce through `rankwise federated` and through XGBoost's server, with the same clients.

Usage: python benches/federated.py PATH_TO_RANKWISE, with a Python that has xgboost==3.2.0.
XGBoost's server binds every interface, so everything runs in a network namespace of its own.
"""

import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import time

SITES = 3
ROUNDS = 5
# A label, the bytes in each site's buffer, and the timed calls in a round.
SIZES = [("8 B", 8, 400), ("1 MiB", 1 << 20, 40), ("25 MiB", 25 << 20, 4)]
PORTS = {"rankwise": 9091, "XGBoost": 9092}
SERVE = "import xgboost.federated as f; f.run_federated_server({}, {})"


def site(port: int, rank: int) -> list[float]:
    """This site's median seconds per call at each size. Every result is checked."""
    import numpy as np  # type: ignore[import-not-found]
    from xgboost import collective  # type: ignore[import-not-found]

    medians = []
    with collective.CommunicatorContext(
        dmlc_communicator="federated",
        federated_server_address=f"127.0.0.1:{port}",
        federated_world_size=SITES,
        federated_rank=rank,
    ):
        for _, size, calls in SIZES:
            pattern = (np.arange(size // 4) % 1000).astype(np.float32)
            data, expected = pattern + rank, pattern * SITES + sum(range(SITES))
            times = []
            for _ in range(1 + calls):
                start = time.perf_counter()
                result = collective.allreduce(data, collective.Op.SUM)
                times.append(time.perf_counter() - start)
                if not np.array_equal(result, expected):
                    raise ValueError(f"a wrong sum of {size} bytes from port {port}")
            medians.append(statistics.median(times[1:]))
    return medians


def measure(port: int, command: list[str]) -> list[float]:
    """The slowest site's figures, with a new server: XGBoost's serves only one run."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while True:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                if server.poll() is not None:
                    sys.exit(f"{command} ended with status {server.returncode}")
                time.sleep(0.02)
            with multiprocessing.get_context("spawn").Pool(SITES) as pool:
                work = pool.starmap_async(site, [(port, rank) for rank in range(SITES)], 1)
                return [max(times) for times in zip(*work.get(timeout=120))]
        finally:
            server.kill()


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    if os.environ.get("FEDERATED_BENCH_ISOLATED") is None:
        os.environ.update(FEDERATED_BENCH_ISOLATED="1", OMP_NUM_THREADS="1")
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    listen = f"127.0.0.1:{PORTS['rankwise']}"
    commands = {
        "rankwise": [sys.argv[1], "federated", "--ranks", str(SITES), "--listen", listen],
        "XGBoost": [sys.executable, "-c", SERVE.format(SITES, PORTS["XGBoost"])],
    }
    rounds = [[measure(PORTS[name], commands[name]) for name in PORTS] for _ in range(ROUNDS)]
    print("| bytes per site | rankwise, ms | XGBoost, ms | speed-up | range over rounds |")
    print("|---|---|---|---|---|")
    for at, (label, _, _) in enumerate(SIZES):
        ours, theirs = (statistics.median(pair[side][at] for pair in rounds) for side in (0, 1))
        ratios = [pair[1][at] / pair[0][at] for pair in rounds]
        figures = f"{ours * 1e3:.3g} | {theirs * 1e3:.3g} | {theirs / ours:.2f}×"
        print(f"| {label} | {figures} | {min(ratios):.2f}–{max(ratios):.2f}× |")


if __name__ == "__main__":
    main()
