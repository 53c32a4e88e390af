"""Autograd has no stable ABI, so the extension must not load into another torch."""

import torch


def require_torch(built_for: str) -> None:
    if str(torch.__version__) != built_for:
        raise ImportError(
            f"gradplan was built for torch {built_for}, but torch {torch.__version__} is "
            "installed. Build it again from its source folder with "
            "`pip install --no-build-isolation --no-deps --force-reinstall .`"
        )
