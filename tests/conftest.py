import os

# Ranks inherit these. One thread each keeps them from crowding one another out.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
os.environ["TORCH_FR_BUFFER_SIZE"] = "100000"  # The flight recorder logs the collectives.


def pytest_addoption(parser):
    parser.addoption("--update-goldens", action="store_true", help="rewrite tests/golden's outputs")
