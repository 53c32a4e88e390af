"""Importing this gives the compiled runtime for the installed torch."""

from gradplan._runtime_folder import load_runtime

load_runtime(__name__)
