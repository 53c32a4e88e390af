"""Checks gradplan on a GPU host with no network. `stage` packs a kit, and `check` runs there."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
KIT = ROOT / "build" / "gpu-kit"
