"""The environment variables and log levels that Retort runs under, and putting back a caller's own."""

import importlib.util
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path

import platformdirs

from retort.errors import InputError
from retort.io.console import is_interactive
from retort.io.files import explaining_full_disk

PACKAGES = ("data_prep", "fairness", "eval", "distill", "train")


@contextmanager
def borrowed_process() -> Iterator[None]:
    """Sets the process up as a command would, for the length of the block."""
    variables, disabled = dict(os.environ), logging.root.manager.disable
    try:
        with warnings.catch_warnings(), explaining_full_disk():
            _import_own_packages()
            configure_torch()
            quiet_libraries()
            yield
    finally:
        logging.disable(disabled)
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update(variables)


def _import_own_packages() -> None:
    """A script's folder comes first on the path, and often holds a train.py or an eval.py."""
    root = Path(__file__).resolve().parents[2]
    for name in PACKAGES:
        if (module := sys.modules.get(name)) is None:
            spec = PathFinder.find_spec(name, [str(root)])
            assert spec and spec.loader
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])
        elif Path(module.__file__ or "").resolve().parent != root / name:
            raise InputError(
                f"Retort has a package {name}, and another of that name is already imported. Rename yours."
            )


def configure_torch() -> None:
    """Call this before importing torch. What the user has set stays."""
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"  # Packs of varying size fragment fixed ones
    # The default is a temporary folder, which a cluster clears after each job.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(platformdirs.user_cache_path("retort") / "compiled"))


def quiet_libraries() -> None:
    """Call before importing them, since they read these variables once."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"  # else loading old weights asks a hub service to convert them
    if os.environ.get("RETORT_DEBUG"):
        return
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    if not is_interactive():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
