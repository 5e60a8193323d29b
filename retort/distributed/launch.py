"""Starting a rank for each device, or joining the ranks that torchrun or accelerate has started."""

import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from retort.config.schema import Config
from retort.distributed import signals
from retort.errors import Exit, InputError
from retort.io.console import complain, console

if TYPE_CHECKING:
    from retort.distributed.process_group import ProcessGroup

# A job script that starts one command a node sets these, with MASTER_ADDR and MASTER_PORT.
NODES, NODE = "RETORT_NODES", "RETORT_NODE"
STORE = "RETORT_STORE"
DEVICE_TIMEOUT = timedelta(minutes=30)  # for ranks to turn up, and for one exchange of tensors
NO_TIMEOUT = timedelta(days=20)
GRACE_SECONDS = 60
OTHERS_SHARDING = ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED")


def has_peers() -> bool:
    """Other commands were started with this one, and wait for it to join them."""
    return os.environ.get("WORLD_SIZE" if _is_launched() else NODES, "1") != "1"


def is_worker() -> bool:
    return os.environ.get("RANK" if _is_launched() else NODE, "0") != "0"


def on_all_devices(config: Config, job: Callable[[], Exit]) -> Exit:
    """Rank 0 does the job. Any other rank serves it."""
    from retort.model.device import Device

    if asked := next((name for name in OTHERS_SHARDING if os.environ.get(name, "").lower() == "true"), None):
        raise InputError(f"{asked} is set, and would have no effect. Launch without it, and set train.shard=true.")
    kind = Device.choose(config.device).kind
    with ExitStack() as stack:
        if not _is_launched():
            stack.enter_context(_started_ranks(_local_ranks(config, kind), kind))
        elif config.devices not in ("auto", local := int(os.environ.get("LOCAL_WORLD_SIZE", "1"))):
            raise InputError(f"devices={config.devices}, but the launcher started {local} on this machine.")
        return _take_part(kind, job)


def planned_ranks(config: Config, kind: str) -> int:
    """Returns how many ranks the job has on all its machines, or would have in a dry run."""
    if _is_launched():
        return int(os.environ["WORLD_SIZE"])
    return int(os.environ.get(NODES, "1")) * _asked_ranks(config, kind)


def _is_launched() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def _asked_ranks(config: Config, kind: str) -> int:
    import torch

    return (max(1, torch.cuda.device_count()) if kind == "cuda" else 1) if config.devices == "auto" else config.devices


def _local_ranks(config: Config, kind: str) -> int:
    import torch

    if (count := _asked_ranks(config, kind)) > (visible := torch.cuda.device_count()) and kind == "cuda":
        raise InputError(f"devices={config.devices}, but only {visible} GPUs are visible.")
    return count


@contextmanager
def _started_ranks(count: int, kind: str) -> Iterator[None]:
    """This process is its machine's first rank, so the command's exit code and signals stay its own."""
    nodes, node = int(os.environ.get(NODES, "1")), int(os.environ.get(NODE, "0"))
    if nodes * count == 1:
        yield
        return
    with tempfile.TemporaryDirectory() as folder:
        shared = {"WORLD_SIZE": str(nodes * count), "LOCAL_WORLD_SIZE": str(count)}
        if nodes == 1:  # nothing need listen to the network
            shared |= {STORE: f"file://{folder}/store"}
            shared |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
        ours, *others = (shared | {"RANK": str(node * count + at), "LOCAL_RANK": str(at)} for at in range(count))
        # With -P, a train.py of the user's doesn't shadow Retort's.
        command = [sys.executable, "-P", "-m", "retort.cli.worker", kind, str(os.getpid())]
        path = {"PYTHONPATH": os.pathsep.join(sys.path)}
        workers = [subprocess.Popen(command, env=os.environ | path | seat, start_new_session=True) for seat in others]
        over = threading.Event()
        for worker in workers:
            threading.Thread(target=_outlive_briefly, args=(worker, over), daemon=True).start()
        try:
            with _environment(ours):
                yield
        finally:
            over.set()
            for worker in workers:
                worker.kill()
                worker.wait()


def _outlive_briefly(worker: subprocess.Popen[bytes], over: threading.Event) -> None:
    """A GPU that waits for a dead rank doesn't notice, and holds up its process."""
    if code := worker.wait():
        while not over.wait(GRACE_SECONDS):
            from retort.distributed import process_group

            if (
                process_group.current().size == 1 or process_group.current().is_in_a_command
            ):  # else it is at work alone, and will notice
                complain(f"Another rank ended with code {code}. What was saved is kept: run the same command again.")
                os._exit(Exit.BROKE)


@contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(settings)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _take_part(kind: str, job: Callable[[], Exit]) -> Exit:
    if not _is_launched() or os.environ["WORLD_SIZE"] == "1":
        return job()
    if is_worker():
        return serve_as_worker(kind)
    with _joined(kind) as group:
        try:
            return job()
        finally:
            group.dismiss_workers()


def serve_as_worker(kind: str) -> Exit:
    console.quiet = True
    with signals.deferred():
        from transformers.utils import HF_MODULES_CACHE

        from retort.distributed.process_group import RankLost
        from retort.model.device import explaining_exhaustion

        sys.path.append(HF_MODULES_CACHE)  # commands may hold classes that came with a model, under trust_remote_code
        try:
            with _joined(kind) as group, explaining_exhaustion():
                group.serve_until_dismissed()
        except RankLost:  # the rank that ended has said why
            return Exit.BROKE
    return Exit.DONE


@contextmanager
def _joined(kind: str) -> Iterator["ProcessGroup"]:
    import torch
    from torch import distributed

    from retort.distributed.process_group import ProcessGroup, belonging_to

    if kind == "cuda":
        _take_gpu(int(os.environ.setdefault("LOCAL_RANK", "0")))
    elif "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))))
    distributed.init_process_group(
        "nccl" if kind == "cuda" else "gloo",
        os.environ.get(STORE, "env://"),
        DEVICE_TIMEOUT,
        int(os.environ["WORLD_SIZE"]),
        int(os.environ["RANK"]),
    )
    of_hosts: Any = distributed.new_group(backend="gloo", timeout=NO_TIMEOUT)
    group = ProcessGroup(of_hosts)
    try:
        with belonging_to(group):
            yield group
    finally:
        if not group.has_lost_rank:  # else it would wait for the others
            distributed.destroy_process_group()


def _take_gpu(index: int) -> None:
    import torch
    from accelerate.utils import check_cuda_p2p_ib_support

    if index >= (visible := torch.cuda.device_count()):
        raise InputError(f"More ranks were started on this machine than its {visible} visible GPUs.")
    torch.cuda.set_device(index)
    if not check_cuda_p2p_ib_support():  # GeForce cards, on which accelerate insists on these
        os.environ.setdefault("NCCL_P2P_DISABLE", "1")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
