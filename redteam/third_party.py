"""Keep the libraries from calling out or writing over the report, and tune the allocator under them."""

import ctypes
import logging
import os
import platform
import socket
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from redteam.errors import DataUnavailableError, first_line

REACH_TIMEOUT_SECONDS = 10
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 2**30
_LARGEST_REUSED = 2**28


def disable_telemetry() -> None:
    """Stop usage reports. The libraries read these settings once, so patch those already imported."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
    for module, setting, value in (
        ("huggingface_hub.constants", "HF_HUB_DISABLE_TELEMETRY", True),
        ("datasets.config", "HF_UPDATE_DOWNLOAD_COUNTS", False),
    ):
        if module in sys.modules:
            setattr(sys.modules[module], setting, value)


def why_unreachable(*, hub: str | None, url: str | None = None, revision: str | None = None) -> str | None:
    """Ask once whether a data set answers; left to themselves, the libraries retry for minutes."""
    import datasets
    import huggingface_hub

    if hub and Path(hub).is_absolute():
        return None if Path(hub).is_dir() else "there is no such folder"
    if datasets.config.HF_HUB_OFFLINE:
        return "offline mode is on"
    try:
        if url:
            session = huggingface_hub.get_session()
            session.head(url, timeout=REACH_TIMEOUT_SECONDS, follow_redirects=True).raise_for_status()
        else:
            api = huggingface_hub.HfApi(endpoint=datasets.config.HF_ENDPOINT)
            api.dataset_info(str(hub), revision=revision, timeout=REACH_TIMEOUT_SECONDS)
    except Exception as error:
        return first_line(error).rstrip(".")
    return None


@contextmanager
def offline() -> Iterator[None]:
    """Serve data sets from the cache, and refuse connections: some tasks download as they are imported."""
    import datasets
    import huggingface_hub

    def refuse(*_: object, **__: object) -> NoReturn:
        raise DataUnavailableError("A task tried to use the network, but this run is offline. Leave it out.")

    with (
        replaced(huggingface_hub.constants, "HF_HUB_OFFLINE", True),
        replaced(datasets.config, "HF_HUB_OFFLINE", True),
        replaced(socket, "getaddrinfo", refuse),
        replaced(socket.socket, "connect", refuse),
    ):
        yield


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def import_bitsandbytes() -> Any:
    """Import bitsandbytes with `kernels` hidden: on AVX-512 CPUs it would fetch a kernel NF4 doesn't need."""
    if "bitsandbytes" in sys.modules:
        return sys.modules["bitsandbytes"]
    modules: dict[str, Any] = sys.modules
    kernels = modules.get("kernels")
    modules["kernels"] = None
    try:
        with _logging_disabled():
            return import_module("bitsandbytes")
    finally:
        if kernels is None:
            del modules["kernels"]
        else:
            modules["kernels"] = kernels


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Silence library warnings, log lines and progress bars, unless REDTEAM_DEBUG is set."""
    if os.environ.get("REDTEAM_DEBUG"):
        yield
        return
    with warnings.catch_warnings(), _logging_disabled():
        warnings.simplefilter("ignore")
        for bars in ("HF_DATASETS_DISABLE_PROGRESS_BARS", "HF_HUB_DISABLE_PROGRESS_BARS", "TQDM_DISABLE"):
            os.environ.setdefault(bars, "1")
        yield


@contextmanager
def _logging_disabled() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)


def reuse_freed_memory() -> None:
    """Left alone, glibc hands back each step's tensors, and faulting them in again is slow."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED)
