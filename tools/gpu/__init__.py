"""Checks gradplan on a GPU host with no network. `stage` packs a kit, and `check` runs there."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
KIT = ROOT / "build" / "gpu-kit"
IS_MOCK = "MOCK_CUDA_DIR" in os.environ
