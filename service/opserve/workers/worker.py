"""A place in the pool, which has a queue and is filled by one process after another."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Protocol

from opserve.workers.frames import Parcel, Reply
from opserve.workers.hosts import Hosts
from opserve.workers.messages import Document
from opserve.workers.process import NotStartedError, Process, pack
from opserve.workers.queues import PATIENCE_SECONDS, Caller, Queue
from opserve.workers.stock import Stock, load_seconds
from opserve_client._calls import WORKER_WAITING
from opserve_client.errors import OpServeError, UnavailableError

_log = logging.getLogger(__name__)

_FIRST_BACKOFF, _MAX_BACKOFF = 0.25, 15.0
_LOADING = ("stage_library", "serve_libraries", "load_model")


class Worker(Protocol):
    """All that the pool asks of a worker, wherever it runs."""

    index: int
    device: str
    generation: int
    """Rises each time that its objects are lost."""
    pending: int
    """Calls that are running or queued. The dispatcher counts them."""
    restarts: Counter[str]
    """By cause."""
    failures: dict[str, str]
    """Why it lacks each library or model that the others have."""

    @property
    def pid(self) -> int | None:
        """None while it is not ready."""

    @property
    def held(self) -> int:
        """The bytes of its handles."""

    @property
    def waiting(self) -> bool:
        """Whether its running call waits for a host."""

    async def start(self) -> None: ...

    async def check_patience(self) -> None:
        """Before work that cannot be turned away later: refuse it if a host is holding this up."""

    async def call(self, method: str, arguments: Document, caller: Caller | None = None) -> Reply:
        """Run a call after those that came before it."""

    async def send(self, parcel: Parcel, caller: Caller, brief: bool = False) -> Reply:
        """The same, for a call that is packed already.

        `brief` calls are small, quick and harmless to repeat. They are sent without waiting for
        each other, which keeps the worker fed.
        """

    async def stop(self) -> None: ...


class LocalWorker:
    def __init__(
        self,
        index: int,
        device: str,
        spawn: Callable[[str, str], Awaitable[Process]],
        stock: Stock,
        hosts: Hosts,
    ) -> None:
        """`spawn` takes a device and a place in handles."""
        self.index, self.device, self.generation, self.pending = index, device, 0, 0
        self.restarts: Counter[str] = Counter()
        self.failures: dict[str, str] = {}
        self._spawn, self._stock, self._call_timeout = spawn, stock, stock.call_timeout
        self._hosts, self._queue = hosts, Queue()
        self._task: asyncio.Future[Any] | None = None  # a host's, that the running call waits for
        self._stalled = ""  # the operator of such a task, once others have lost patience
        self._process: Process | None = None
        self._settled = asyncio.Event()  # there is a process, or a reason why there is none
        self._trouble = ""
        self._supervisor: asyncio.Task[None] | None = None

    @property
    def pid(self) -> int | None:
        return None if self._process is None else self._process.pid

    @property
    def held(self) -> int:
        return 0 if self._process is None else self._process.held

    @property
    def waiting(self) -> bool:
        return self._task is not None and not self._task.done()

    @property
    def _place(self) -> str:
        return f"{self.index}-{self.generation}"

    async def check_patience(self) -> None:
        if self._task is not None and self.waiting and not self._stalled:
            await asyncio.wait([self._task], timeout=PATIENCE_SECONDS)
        if self.waiting and self._stalled:
            raise self._held_up()

    async def start(self) -> None:
        self._process = await self._start_process()
        self._settled.set()
        self._supervisor = asyncio.create_task(self._supervise(self._process))

    async def call(self, method: str, arguments: Document, caller: Caller | None = None) -> Reply:
        seconds = load_seconds(self._call_timeout) if method in _LOADING else None
        return await self.send(pack((method, arguments)), caller or Caller(), seconds=seconds)

    async def send(
        self, parcel: Parcel, caller: Caller, brief: bool = False, seconds: float | None = None
    ) -> Reply:
        arrived, ran = time.monotonic(), caller.ran
        if not self._queue.enter_now(brief):
            if self._stalled and _can_be_refused(caller):
                raise self._held_up()
            await self._queue.wait(caller, brief)
        try:
            while True:
                if self._process is None:
                    await self._settled.wait()
                if (process := self._process) is None:
                    raise UnavailableError(f"worker {self.index} {self._trouble}")
                if caller.refusal is not None:
                    raise caller.refusal
                try:
                    return await process.send(parcel, seconds or self._call_timeout, caller)
                except NotStartedError:
                    continue
                finally:
                    if process.ended.done():
                        self._lose(process)
        finally:
            caller.queued += time.monotonic() - arrived - (caller.ran - ran)
            self._queue.exit()

    async def stop(self) -> None:
        if self._supervisor is not None:
            self._supervisor.cancel()
            await asyncio.wait([self._supervisor])
        process, self._process, self._trouble = self._process, None, "has stopped"
        self._settled.set()
        if process is not None:
            await process.stop(self._call_timeout)

    def _attend(self, place: str, parcel: Parcel, caller: Caller) -> asyncio.Future[Any]:
        host, task = parcel.open()
        self._task = outcome = self._hosts.ask(place, host, task, caller)
        alarm = outcome.get_loop().call_later(PATIENCE_SECONDS, self._stall, task["op"])
        outcome.add_done_callback(lambda _: self._resume(alarm))
        return outcome

    def _stall(self, operator: str) -> None:
        """Turn away the calls that wait, since the host itself may be waiting for one of them."""
        self._stalled = operator
        for caller in filter(_can_be_refused, self._queue.callers()):
            caller.refuse(self._held_up())

    def _resume(self, alarm: asyncio.TimerHandle) -> None:
        alarm.cancel()
        self._task, self._stalled = None, ""

    def _held_up(self) -> OpServeError:
        return UnavailableError(
            f"worker {self.index} is waiting for the host of {self._stalled}, so it cannot take "
            "this call; a hosted operator can call only the other workers",
            WORKER_WAITING,
        )

    def _lose(self, process: Process) -> None:
        """Whoever sees a death first records it, so no caller hears of it before the books."""
        if self._process is process:
            self._process = None
            self._settled.clear()
            self._hosts.forget(self._place)
            if self._task is not None and self.waiting:
                self._task.set_result({})
            self.generation += 1
            cause, how, stack, request_id = process.ended.result()
            self.restarts[cause] += 1
            extra = {"stack": stack, "request_id": request_id}
            text = "worker %d (pid %d) %s; starting another"
            _log.error(text, self.index, process.pid, how, extra=extra)

    async def _supervise(self, process: Process) -> None:
        while True:
            await asyncio.shield(process.ended)
            self._lose(process)
            self._process = process = await self._restart()
            self._settled.set()

    async def _restart(self) -> Process:
        backoff = _FIRST_BACKOFF
        while True:
            try:
                return await self._start_process()
            except (OpServeError, OSError) as error:
                self.restarts["start"] += 1
                self._trouble = f"cannot start: {error}"
                _log.error("worker %d %s; next try in %g s", self.index, self._trouble, backoff)
            self._settled.set()  # calls get a 503 and do not pile up
            await asyncio.sleep(backoff)
            backoff = min(2 * backoff, _MAX_BACKOFF)

    async def _start_process(self) -> Process:
        process = await self._spawn(self.device, self._place)
        process.attend = partial(self._attend, self._place)
        try:
            self.failures = await self._stock.replay(process, self.device)
        except BaseException:
            process.kill()
            raise
        return process


def _can_be_refused(caller: Caller) -> bool:
    """The gateway's own calls, which have no request, must run."""
    return bool(caller.request_id) and not caller.committed
