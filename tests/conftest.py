import os

import pytest

# Ranks inherit these. One thread each keeps them from crowding one another out.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
os.environ["TORCH_FR_BUFFER_SIZE"] = "100000"  # The flight recorder logs the collectives.
# On shared cores, Gloo's thread would preempt the holder of a lock and then spin on it.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_addoption(parser):
    parser.addoption("--update-goldens", action="store_true", help="rewrite tests/golden's outputs")


@pytest.fixture
def assert_golden(request):
    def check(actual, path):
        if request.config.getoption("--update-goldens"):
            path.write_text(actual)
        assert actual == path.read_text()

    return check
