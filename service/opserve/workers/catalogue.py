"""The loaded libraries. A load or an unload reaches every worker or none."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path

from opserve.core.errors import LibraryError
from opserve.core.operator import OperatorInfo
from opserve.core.registry import LibraryInfo, Registry
from opserve.libraries import STANDARD, Snapshot
from opserve.libraries.snapshot import digests
from opserve.workers.ledger import Ledger
from opserve.workers.pool import Pool
from opserve.workers.process import Process
from opserve_client._names import count, quote, suggest
from opserve_client.errors import (
    ConflictError,
    DeadlineError,
    NotFoundError,
    OpServeError,
    WorkerCrashedError,
)

_log = logging.getLogger(__name__)


class Catalogue:
    def __init__(
        self,
        pool: Pool,
        ledger: Ledger,
        snapshots: dict[str, Snapshot],
        spawn_scratch: Callable[[], Awaitable[Process]],
        load_seconds: float,
    ) -> None:
        """`snapshots` is kept up to date here, and replayed into each new worker process."""
        self.libraries: dict[str, LibraryInfo] = {}
        self.operators: Registry[OperatorInfo] = Registry()
        self._pool, self._ledger, self.snapshots = pool, ledger, snapshots
        self._spawn_scratch, self._load_seconds = spawn_scratch, load_seconds
        self.edition = 0  # rises with each change
        self._changing = asyncio.Lock()

    async def start(self) -> None:
        self._list((await self._pool.workers[0].call("describe_standard", {})).value)

    async def load(
        self, snapshot: Snapshot, *, trial: bool = True, over: Snapshot | None = None
    ) -> LibraryInfo:
        """`trial` first loads it in a process of its own, so that a crash costs no handles.

        If `over` is given, that must be what it replaces.
        """
        if snapshot.name == STANDARD:
            raise ConflictError(f"the name {STANDARD!r} belongs to the built-in library")
        async with self._changing:
            if over not in (None, self.snapshots.get(snapshot.name)):
                raise ConflictError("it was unloaded or replaced in the meantime")
            loaded = self.libraries.get(snapshot.name)
            if loaded is not None and loaded.digest == snapshot.digest:
                return loaded
            try:
                if trial:
                    self.operators.check(info := await self._try(snapshot))
                    snapshot = await _with_siblings(snapshot, info)
                info = await self._stage(snapshot)
            except WorkerCrashedError as error:
                raise LibraryError(f"{snapshot.path.name} failed to load: {error}") from None
            except DeadlineError as error:
                raise DeadlineError(f"{snapshot.path.name} failed to load: {error}") from None
            self.snapshots[snapshot.name] = (
                snapshot if trial else await _with_siblings(snapshot, info)
            )
            await self._publish()
            self._list(info)
        _log.info("loaded %r with %s", info.name, count(len(info.ops), "operator"))
        for warning in info.warnings:
            _log.warning("%r: %s", info.name, warning)
        return info

    async def unload(self, name: str) -> None:
        async with self._changing:
            if name not in self.libraries:
                hint = suggest(name, self.libraries)
                raise NotFoundError(f"no library named {quote(name)} is loaded{hint}")
            if name == STANDARD:
                raise ConflictError("the standard operators are always loaded")
            if users := self._ledger.using(name):
                raise ConflictError(
                    f"library {quote(name)} is in use by {count(users, 'handle')}; destroy "
                    "its instances and executors first"
                )
            del self.libraries[name], self.snapshots[name]
            self.operators.remove(name)
            self.edition += 1
            await self._publish()
        _log.info("unloaded %r", name)

    async def _try(self, snapshot: Snapshot) -> LibraryInfo:
        process = await self._spawn_scratch()
        try:
            reply = await process.call("stage_library", {"snapshot": snapshot}, self._load_seconds)
            info: LibraryInfo = reply.value
            return info
        finally:
            process.kill()
            await process.ended

    async def _stage(self, snapshot: Snapshot) -> LibraryInfo:
        try:
            replies = await self._pool.broadcast("stage_library", {"snapshot": snapshot})
            info: LibraryInfo = replies[0].value
            self.operators.check(info)
        except OpServeError:
            await self._publish()  # drops what was staged
            raise
        return info

    async def _publish(self) -> None:
        # With the snapshots, since a worker may have been replaced after it staged one. A worker
        # that is down, or dies here, gets them when it is replaced.
        with contextlib.suppress(OpServeError):
            await self._pool.broadcast("serve_libraries", {"snapshots": [*self.snapshots.values()]})

    def _list(self, info: LibraryInfo) -> None:
        self.libraries[info.name] = info
        self.operators.add(info)
        self.edition += 1


async def _with_siblings(snapshot: Snapshot, info: LibraryInfo) -> Snapshot:
    return replace(snapshot, siblings=await asyncio.to_thread(digests, map(Path, info.siblings)))
