"""Tensor parallelism on `torch.distributed`: NCCL between one machine's GPUs, and gloo on its CPU."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from infercore import EngineError
from infercore.contract import Group, UnavailableError

distributed: Any = torch.distributed  # which backends it has depends on the build

_PATH_BYTES = 4096
_PATIENCE = timedelta(minutes=10)  # only a last resort: the core notices a lost member far sooner


class ProcessGroup:
    """It has no part in torch's default group, so a process can make one after another.

    The members meet through a private folder, and open no port beyond loopback.
    """

    def __init__(self, group: Group, device: torch.device) -> None:
        self._group, self._is_gloo = group, device.type != "cuda"
        self._woken = threading.Event()
        self._is_broken = False
        self._folder = TemporaryDirectory(prefix="infercore-group-")
        path = bytearray(os.fsencode(os.path.join(self._folder.name, "store")).ljust(_PATH_BYTES, b"\0"))
        try:
            self._meet()
            group.collective.broadcast(memoryview(path))
            self._backend = _backend(
                distributed.FileStore(os.fsdecode(bytes(path).rstrip(b"\0")), group.size), group, device
            )
        except BaseException:
            self._folder.cleanup()
            raise
        group.collective.on_break(self._break)

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Surround a pass. Once it has begun, the members cannot fall back into line after an error."""
        self._meet()
        try:
            yield
        except Exception as error:
            raise UnavailableError(f"A pass failed in the middle of its exchanges: {error}") from error

    def all_reduce(self, part: Tensor) -> Tensor:
        """Return the sum of every member's part. It may overwrite this one."""
        part = part.contiguous()
        self._wait(self._backend.allreduce([part]))
        return part

    def gathering(self, head: Callable[[Tensor], Tensor], rows: Sequence[range]) -> Callable[[Tensor], Tensor]:
        """Make the whole LM head of this member's slice. `rows` has each member's token ids."""
        widest = max(map(len, rows))

        def whole(x: Tensor) -> Tensor:
            own = head(x)
            own = functional.pad(own, (0, widest - own.shape[1])).contiguous()
            parts = [torch.empty_like(own) for _ in rows]
            self._wait(self._backend.allgather([parts], [own]))
            return torch.cat([part[:, : len(ids)] for part, ids in zip(parts, rows, strict=True)], 1)

        return whole

    def close(self) -> None:
        """To free a backend waits for any member that is frozen, so another thread does it."""
        threading.Thread(target=[vars(self).pop("_backend")].clear, daemon=True).start()
        self._folder.cleanup()

    def _meet(self) -> None:
        self._group.collective.all_gather([memoryview(bytearray(1)) for _ in range(self._group.size)])

    def _wait(self, work: Any) -> None:
        """With NCCL, only the device's stream waits, and `abort` frees it. Nothing frees gloo's own wait."""
        if self._is_gloo:
            self._woken = woken = threading.Event()
            work.get_future().add_done_callback(lambda _: woken.set())
            if not self._is_broken:
                woken.wait()
        if self._is_broken:
            raise UnavailableError("The group is broken.")
        work.wait()

    def _break(self) -> None:
        self._is_broken = True
        self._woken.set()
        if not self._is_gloo and (backend := vars(self).get("_backend")):
            threading.Thread(target=backend.abort, daemon=True).start()


def _backend(store: object, group: Group, device: torch.device) -> Any:
    if device.type == "cuda" and distributed.is_nccl_available():
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")  # abort the communicator, and not the process
        return distributed.ProcessGroupNCCL(store, group.rank, group.size, distributed.ProcessGroupNCCL.Options())
    if device.type != "cpu" or not distributed.is_gloo_available():
        raise EngineError(f"This build of torch has no collectives for {device}. Leave out --tensor-parallel.")
    gloo = distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout, options._threads = [gloo.create_device(hostname="127.0.0.1")], _PATIENCE, 1
    return gloo(store, group.rank, group.size, options)
