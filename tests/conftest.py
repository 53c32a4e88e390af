import importlib
import os

import pytest

pytest_plugins = ["support.command"]

# Ranks inherit these. One thread each keeps them from crowding one another out.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
os.environ["TORCH_FR_BUFFER_SIZE"] = "100000"  # The flight recorder logs the collectives.
# Ranks are forked, which fails once a library has asked CUDA itself whether there is a GPU.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
# On shared cores, Gloo's thread would preempt the holder of a lock and then spin on it.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_addoption(parser):
    parser.addoption("--update-goldens", action="store_true", help="rewrite tests/golden's outputs")
    parser.addoption("--no-emulator", action="store_true", help="for a build that lacks it")
    parser.addoption(
        "--device",
        choices=["cpu", "emu", "cuda"],
        default="cpu",
        help="where ranks run; another than cpu selects the tests that can run there",
    )


def pytest_configure(config):
    if (
        config.getoption("--device") == "cuda"
        and not importlib.import_module("torch").cuda.is_available()
    ):
        raise pytest.UsageError("--device=cuda needs a GPU. Without one, use tests/mock_cuda/run")
    config.addinivalue_line("markers", "on_ranks(device): set by support.ranks.on_ranks")
    os.environ["GRADPLAN_TEST_DEVICE"] = config.getoption("--device")


def pytest_collection_modifyitems(config, items):
    chosen = config.getoption("--device")
    absent = ("cuda", "accelerator", "emu") if config.getoption("--no-emulator") else ("cuda",)

    def runs_there(item):
        mark = item.get_closest_marker("on_ranks")
        if chosen == "cpu":
            return not mark or mark.args[0] not in absent
        return mark and mark.args[0] in (None, "accelerator", chosen)

    config.hook.pytest_deselected(items=[item for item in items if not runs_there(item)])
    items[:] = filter(runs_there, items)


@pytest.fixture
def assert_golden(request):
    def check(actual, path):
        if request.config.getoption("--update-goldens"):
            path.write_text(actual)
        assert actual == path.read_text()

    return check
