"""The set of workers, and which of them takes a call."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TypeVar

from opserve.core.devices import serves
from opserve.workers.frames import Reply
from opserve.workers.messages import Document
from opserve.workers.worker import Worker
from opserve_client.errors import UnprocessableError

T = TypeVar("T")

_REMEMBERED_CLIENTS = 10_000


class Pool:
    def __init__(self, workers: Sequence[Worker]) -> None:
        self.workers = workers
        names = {name for w in workers for name in (w.device, w.device.partition(":")[0])}
        self._by_device = {name: [w for w in workers if serves(w.device, name)] for name in names}
        self._homes: OrderedDict[tuple[str, str], Worker] = OrderedDict()
        self._turns = dict.fromkeys(workers, 0)  # when each was last given a new owner

    async def start(self) -> None:
        await finish_all(worker.start() for worker in self.workers)

    async def stop(self) -> None:
        await finish_all(worker.stop() for worker in self.workers)

    async def broadcast(self, method: str, arguments: Document) -> list[Reply]:
        return await finish_all(worker.call(method, arguments) for worker in self.workers)

    async def check_patience(self) -> None:
        await finish_all(worker.check_patience() for worker in self.workers)

    def least_busy(self, device: str) -> Worker:
        workers = self.workers_of(device)
        for worker in workers:
            if not worker.pending and worker.pid is not None:
                return worker
        return min(workers, key=lambda worker: (worker.pid is None, worker.waiting, worker.pending))

    def home(self, device: str, client: str | None, handles: Callable[[Worker], int]) -> Worker:
        """Where a new handle goes. A named client keeps one worker for each device."""
        workers = self.workers_of(device)
        if client is not None:
            for worker in workers:
                if self._homes.get((client, worker.device)) is worker:
                    self._homes.move_to_end((client, worker.device))
                    return worker
        worker = min(
            workers, key=lambda w: (w.pid is None, w.waiting, w.pending, handles(w), self._turns[w])
        )
        self._turns[worker] = max(self._turns.values()) + 1
        if client is not None:
            self._homes[client, worker.device] = worker
            if len(self._homes) > _REMEMBERED_CLIENTS:
                self._homes.popitem(last=False)
        return worker

    def workers_of(self, device: str) -> list[Worker]:
        if device in self._by_device:
            return self._by_device[device]
        devices = list(dict.fromkeys(worker.device for worker in self.workers))
        hint = "; GPUs need CuPy, from the extra cuda12 or cuda13" if devices == ["cpu"] else ""
        raise UnprocessableError(
            f"this server has no device {device}, only {', '.join(devices)}{hint}"
        )


async def finish_all(tasks: Iterable[Awaitable[T]]) -> list[T]:
    """Run tasks together. A failure is raised only once all of them have finished."""
    results = []
    for outcome in await asyncio.gather(*tasks, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
        results.append(outcome)
    return results
