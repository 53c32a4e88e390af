"""Runs the benchmark on two CPU ranks, each pinned to a core."""

import argparse
import os
import subprocess
import sys
import tempfile

from tools.bench import link

LOOPBACK = "loopback"
DEFAULT_RUNS = ["tied-lm:0.7", "lora-pair:0.7", f"many-small:{LOOPBACK}", "branchy:0.7"]


def parse_run(text: str) -> tuple[str, float | None]:
    workload, _, speed = text.partition(":")
    if speed in ("", LOOPBACK):
        return workload, None
    if not 0 < float(speed) < 100:
        raise ValueError(speed)
    return workload, float(speed)


def launch(workload: str, share: float | None, rounds: int, namespaces: list[str] | None) -> int:
    cores = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder:
        ranks = []
        for rank in range(2):
            command = ["taskset", "-c", str(cores[rank % len(cores)]), sys.executable]
            command += ["-m", "tools.bench.rank", workload, f"--rounds={rounds}"]
            command += [f"--init-method=file://{folder}/store"]
            interface = "lo"
            if share and namespaces:
                command = ["ip", "netns", "exec", namespaces[rank], *command, f"--share={share}"]
                interface = link.INTERFACE
            settings = {"RANK": str(rank), "WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
            environment = os.environ | settings | {"GLOO_SOCKET_IFNAME": interface}
            ranks.append(subprocess.Popen(command, env=environment))
        try:
            return ranks[0].wait() or ranks[1].wait()
        finally:
            for process in ranks:
                process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.bench", description=__doc__)
    parser.add_argument(
        "runs",
        nargs="*",
        type=parse_run,
        default=[parse_run(run) for run in DEFAULT_RUNS],
        metavar="WORKLOAD:LINK",
        help=f"LINK is '{LOOPBACK}', or the share of backward that reducing all gradients takes "
        f"(default: {' '.join(DEFAULT_RUNS)})",
    )
    parser.add_argument("--rounds", type=int, default=30)
    arguments = parser.parse_args()
    if arguments.rounds < 2:
        parser.error("--rounds must be at least 2")

    with link.namespaces() as namespaces:
        if namespaces is None:
            print("A shaped link needs root and iproute2, so all runs use loopback.\n", flush=True)
        for workload, share in arguments.runs:
            if status := launch(workload, share, arguments.rounds, namespaces):
                sys.exit(status)


if __name__ == "__main__":
    main()
