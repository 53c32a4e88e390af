"""Plants bugs in the working tree, one at a time, and checks that the tests catch each."""

import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

_SIMULATION = ("build/cmake/tests/simulation/simulation_tests", "--gtest_fail_fast")
_BUILD_SIMULATION = ("cmake", "--build", "build/cmake", "--target", "simulation_tests")
_PROPERTIES = ("pytest", "-q", "tests/rounds/test_properties.py::test_random_jobs")
_AUDIT = ("pytest", "-xq", "tests/launch/test_launchers.py::test_workers_that_the_script_spawns")
_ORDER = ("pytest", "-q", "-x", "tests/rounds/test_order.py")
_STREAMS = ("pytest", "-q", "-x", "tests/devices/test_streams.py")


class Bug(NamedTuple):
    name: str
    path: str
    right: str
    wrong: str
    checks: list[tuple[str, ...]]


BUGS = [
    Bug(
        "no repair",
        "runtime/protocol/messages/status.cpp",
        "launchedInBucket && !(facts & kLate) ?",
        "launchedInBucket ?",
        [_SIMULATION, _PROPERTIES],
    ),
    Bug(
        "a swapped launch order",
        "runtime/protocol/launch_queue.cpp",
        "return progress.collectivesBefore(bucket) <= modelCollectives_;",
        "return mayGoNow(progress, bucket);",
        [_SIMULATION, _ORDER],
    ),
    Bug(
        "join always divides by all ranks",
        "runtime/protocol/join_state.cpp",
        "static_cast<int>(ranks.size()) : active;",
        "static_cast<int>(ranks.size()) : active + (std::ssize(ranks) - active);",
        [_SIMULATION],
    ),
    Bug(
        "a rank replans by its own facts",
        "runtime/protocol/planning/plan_keeper.cpp",
        "const bool leftPlan = replanner_.observe(facts,",
        "const bool leftPlan = replanner_.observe(reducer_.report().gradients,",
        [_SIMULATION],
    ),
    Bug(
        "a stale plan is never replaced",
        "runtime/protocol/planning/plan_keeper.cpp",
        "(!schedule_ || (isDue && leftPlan))",
        "(!schedule_ || (isDue && !leftPlan))",
        [_SIMULATION],
    ),
    Bug(
        "an abandoned round sends no buckets",
        "runtime/protocol/session.cpp",
        "  launch(&LaunchQueue::finish, threw ?",
        "  launch(threw ? &LaunchQueue::advance : &LaunchQueue::finish, threw ?",
        [_SIMULATION],
    ),
    Bug(
        "a sum for the mean",
        "runtime/protocol/transport.h",
        "1.0 / divisor_.value_or(nominalSize())",
        "1.0 / divisor_.value_or(1)",
        [_SIMULATION],
    ),
    Bug(
        "packing does not scale",
        "runtime/buffers/bucket_buffer.cpp",
        "pack(channel.share());",
        "pack(1);",
        [_PROPERTIES, _AUDIT],
    ),
    Bug(
        "packing does not wait for other streams",
        "runtime/buffers/bucket_buffer.cpp",
        "waitForStream(packing, awaited.emplace_back(*producing));",
        "awaited.emplace_back(*producing);",
        [_STREAMS],
    ),
    Bug(
        "a late contribution does not wait for packing",
        "runtime/buffers/gradient.cpp",
        "  waitForStream(accumulating, stream_.value_or(accumulating));\n",
        "",
        [_STREAMS],
    ),
    Bug(
        "a split table does not wait for other streams",
        "runtime/buffers/rows.cpp",
        "    order_.use(sum_);\n    sum_.add_(part);",
        "    sum_.add_(part);",
        [_STREAMS],
    ),
    Bug(
        "no fence",
        "runtime/c10d/fence.cpp",
        "if (latest_.empty() || !needsFence(collective))",
        "if (latest_.empty() || needsFence(collective))",
        [_STREAMS],
    ),
]


def _build(command: tuple[str, ...] = ("make", "build")) -> None:
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def _is_caught(bug: Bug) -> bool:
    path = Path(bug.path)
    source = path.read_text()
    if source.count(bug.right) != 1:
        sys.exit(f"{path} no longer has one place for '{bug.name}'. Update {Path(__file__).name}.")
    try:
        path.write_text(source.replace(bug.right, bug.wrong))
        _build(_BUILD_SIMULATION) if bug.checks == [_SIMULATION] else _build()
    finally:
        path.write_text(source)
    # Both runners exit with 1 for a failed test, and otherwise if they could not run it.
    caught = [subprocess.run(check, capture_output=True).returncode == 1 for check in bug.checks]
    for check, is_caught in zip(bug.checks, caught, strict=True):
        print(f"{bug.name}: {'caught' if is_caught else 'MISSED'} by {' '.join(check)}", flush=True)
    return all(caught)


def main() -> None:
    """With arguments, only the bugs whose names contain one of them."""
    chosen = [bug for bug in BUGS if any(word in bug.name for word in sys.argv[1:] or [""])]
    if not chosen:
        sys.exit(f"No such bug. There are: {'; '.join(bug.name for bug in BUGS)}.")
    try:
        results = [_is_caught(bug) for bug in chosen]
    finally:
        _build()
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
