"""The gateway's side of the server, put together. It knows nothing of HTTP."""

import asyncio
import os

from opserve.libraries import Snapshot
from opserve.workers import machine
from opserve.workers.budget import Budget
from opserve.workers.catalogue import Catalogue
from opserve.workers.dispatcher import Dispatcher
from opserve.workers.hosts import Hosts
from opserve.workers.ledger import Ledger
from opserve.workers.models import Models
from opserve.workers.pool import Pool
from opserve.workers.process import Process
from opserve.workers.reloading import reload_edits
from opserve.workers.segments import Segment, Segments
from opserve.workers.settings import Config, Settings
from opserve.workers.stock import Stock, load_seconds
from opserve.workers.worker import LocalWorker
from opserve_client.errors import UnavailableError

_START_WAIT_SECONDS = 10
_SPAWN_SECONDS = 120  # to import NumPy, or to open a GPU


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings, limits = settings, settings.limits
        cores = machine.usable_cores()
        workers, self.threads = machine.share_cores(cores, settings.workers, settings.threads)
        devices = ["cpu"] * workers + [f"gpu:{index}" for index in range(machine.count_gpus())]
        stock = Stock(limits.call_timeout)
        self.budget = Budget(limits.max_memory_bytes)
        self.segments = Segments(lambda: self.budget.room)
        self.ledger = Ledger(limits.handle_ttl)
        self.hosts = Hosts(limits.call_timeout)
        self.pool = Pool(
            [LocalWorker(n, d, self._spawn, stock, self.hosts) for n, d in enumerate(devices)]
        )
        self.models = Models(self.pool, stock.models)
        self.dispatcher = Dispatcher(self.pool, self.ledger, limits)
        self.catalogue = Catalogue(
            self.pool,
            self.ledger,
            self.hosts,
            stock.sources,
            lambda: self._spawn(devices[-1], "trial"),
            load_seconds(limits.call_timeout),
        )
        self.started = asyncio.Event()
        self.draining = False
        self._routines: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        await self.pool.start()
        await self.catalogue.start()
        for path in self.settings.libraries:
            await self.catalogue.load(Snapshot.read(path), trial=False)
        for name, source in self.settings.models:
            await self.models.load(name, source, self.settings.limits.max_archive_bytes)
        self._routines.append(asyncio.create_task(self._sweep()))
        if self.settings.reload:
            self._routines.append(asyncio.create_task(reload_edits(self.catalogue)))
        self.started.set()

    async def stop(self) -> None:
        for routine in self._routines:
            routine.cancel()
        self.hosts.close()
        await asyncio.gather(*self.dispatcher.chores)
        await self.pool.stop()

    def forget(self, segment: Segment) -> None:
        """Have the workers unmap a segment that will not be lent again."""
        forgetting = self.pool.broadcast("forget_segment", {"serial": segment.serial})
        self.dispatcher.leave_running(forgetting)

    def trouble(self) -> str | None:
        """Why the server is not ready, if it is not."""
        if self.draining or not self.started.is_set():
            return f"the server is {'draining' if self.draining else 'starting'}"
        ready = {worker.device for worker in self.pool.workers if worker.pid is not None}
        for worker in self.pool.workers:
            if worker.device not in ready:
                return f"no worker of {worker.device} is ready"
        return None

    def check_ready(self) -> None:
        if (trouble := self.trouble()) is not None:
            raise UnavailableError(trouble)

    async def wait_until_started(self) -> None:
        try:
            await asyncio.wait_for(self.started.wait(), _START_WAIT_SECONDS)
        except TimeoutError:
            raise UnavailableError("the server is starting") from None

    async def _spawn(self, device: str, place: str) -> Process:
        settings, limits = self.settings, self.settings.limits
        config = Config(
            *(device, f"{self.ledger.run}-{place}", os.getpid(), self.threads, settings.backend),
            *(limits.max_graph_nodes, limits.max_tensor_bytes),
            *(settings.log_format, settings.log_level),
        )
        process = await Process.spawn(config, self.segments, self.budget)
        try:
            await process.call("destroy", {"handles": []}, _SPAWN_SECONDS)  # answered once it is up
        except BaseException:
            process.kill()
            raise
        return process

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(min(1, self.ledger.ttl / 4 or 1))
            self.segments.trim()
            self.ledger.forget_lost(self.pool.workers)
            if expired := self.ledger.expired():
                self.dispatcher.destroy_later(expired, "handle_expired")
            for host in self.hosts.expired():
                self.dispatcher.leave_running(self.catalogue.withdraw(host, "handle_expired"))
