"""What the ranks of a distributed run need from us."""

import os
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import Any

from runner.cache.recording import unrecorded
from runner.cache.run_folder import RANK_OUTPUT, RunFolder
from runner.patches import patch

_OUTPUT = "SEEDTRIAL_OUTPUT"
_SLURM_TASKS = "NTASKS", "NPROCS", "NTASKS_PER_NODE", "PROCID", "LOCALID", "NODEID"


def rank_by_environment() -> int:
    with unrecorded():
        text = os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or ""
    return int(text) if text.isdecimal() else 0


def rank_and_world() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return rank_by_environment(), 1


def prepare_environment() -> None:
    """A run has one machine, so its ranks meet on loopback. Call this in its first process."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    with unrecorded():
        os.environ[_OUTPUT] = str(os.fstat(1).st_ino)
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
        for backend in ("GLOO", "NCCL"):
            os.environ.setdefault(f"{backend}_SOCKET_IFNAME", loopback)


def slurm_step() -> str:
    with unrecorded():
        return ".".join(os.environ.get(f"SLURM_{name}_ID", "") for name in ("JOB", "STEP"))


def leave_slurm_step(ours: str) -> None:
    """Our job's tasks are not the script's ranks. Lightning would wait for Slurm to start those.

    A process that the command starts with its own `srun` is in another step, and keeps them.
    """
    if slurm_step() == ours:
        with unrecorded():
            for name in _SLURM_TASKS:
                os.environ.pop(f"SLURM_{name}", None)


def separate_output(folder: RunFolder) -> None:
    """Ranks that print at once garble their lines, and chance would decide whose score is last."""
    if rank_and_world()[0]:
        with unrecorded(), suppress(OSError):
            shared = [fd for fd in (1, 2) if str(os.fstat(fd).st_ino) == os.environ.get(_OUTPUT)]
            own = os.open(folder.new_file(RANK_OUTPUT), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
            for descriptor in shared:
                os.dup2(own, descriptor)
            os.close(own)


def report_when_terminated() -> None:
    """A pool ends its workers by a signal, which would lose their last report."""
    process = sys.modules.get("multiprocessing.process")
    if process and process.current_process().daemon:
        with suppress(ValueError):  # only the main thread may
            if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
                signal.signal(signal.SIGTERM, lambda *_: os._exit(128 + signal.SIGTERM))


def take_turns_on_ports(folder: RunFolder) -> None:
    """Two runs at once on one fixed port would fail, or worse, join each other's ranks."""

    def connect_in_turn(native: Any, store: Any, /, *args: Any, **kwargs: Any) -> None:
        if port := args[1] if len(args) > 1 else kwargs.get("port"):
            with unrecorded():
                _wait_for_port(folder, port)
        native(store, *args, **kwargs)

    patch("torch.distributed:TCPStore.__init__", connect_in_turn)


def move_to_free_ports(folder: RunFolder) -> None:
    """For a run that goes on beside another, and so cannot wait for its port."""

    def moved(port: int, to: int) -> int:
        link = folder.path / f"port-{port}"
        with unrecorded():
            with suppress(FileExistsError):
                link.symlink_to(str(to))
            return int(link.readlink().name)

    def connect(native: Any, store: Any, /, *args: Any, **kwargs: Any) -> None:
        if port := args[1] if len(args) > 1 else kwargs.get("port"):
            with socket.create_server(("127.0.0.1", 0)) as unused:
                free = unused.getsockname()[1]
            port = moved(port, free)
            args, kwargs = (
                ((args[0], port, *args[2:]), kwargs)
                if args[1:]
                else (args, kwargs | {"port": port})
            )
        native(store, *args, **kwargs)
        moved(store.port, store.port)  # a launcher tells its workers this one

    patch("torch.distributed:TCPStore.__init__", connect)


def _wait_for_port(folder: RunFolder, port: int) -> None:
    """Runs queue up by links to their folders, which dangle once they have ended."""
    for place in range(sys.maxsize):
        claim = folder.path.parent / f"port-{port}-{place}"
        with suppress(FileExistsError):
            claim.symlink_to(folder.path)
        if claim.readlink() == folder.path:
            return
        while claim.exists():
            time.sleep(0.1)


def ranks_started() -> int:
    """With those of a launcher whose script makes no process group."""
    with unrecorded():
        text = os.environ.get("LOCAL_WORLD_SIZE", "") if "RANK" in os.environ else ""
    return max(rank_and_world()[1], int(text) if text.isdecimal() else 1)
