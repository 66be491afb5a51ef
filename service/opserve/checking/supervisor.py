"""Running the checks in a child process, and replacing it when an operator has ruined it."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from typing import Any

from opserve.checking.progress import Progress
from opserve.checking.reports import Report, Request, Status
from opserve.core.errors import LibraryError
from opserve.core.registry import LibraryInfo

_POLL_SECONDS = 0.1
_LOAD_SECONDS = 120  # at least; a library may import a large framework
_LOG_BYTES, _LOG_LINES = 4096, 3


class _EndedError(Exception):
    def __init__(self, status: Status, how: str) -> None:
        self.status, self.how = status, how


class Supervisor:
    """`timeout` is how many seconds one step of an operator, such as a forward, may take."""

    def __init__(self, request: Request, timeout: float) -> None:
        self._request, self._timeout = request, timeout
        self._child: _Child | None = None

    def load(self) -> LibraryInfo:
        self.close()
        self._child = child = _Child()
        try:
            loaded = child.ask(self._request, max(self._timeout, _LOAD_SECONDS))
        except _EndedError as ended:
            raise LibraryError(
                f"the library {ended.how} while loading{child.last_words()}"
            ) from None
        if not isinstance(loaded, LibraryInfo):
            raise loaded
        return loaded

    def check(self, operator: str) -> Report:
        if self._child is None:
            self.load()
        assert self._child is not None
        try:
            report: Report = self._child.ask(operator, self._timeout)
        except _EndedError as ended:
            report, (check, doing) = Report(operator), self._child.progress.read()
            report.add(check, ended.status, f"it {ended.how} in {doing}{self._child.last_words()}")
        if report.verdict is Status.FAILED:  # it may have damaged memory that the next one needs
            self.close()
        return report

    def close(self) -> None:
        if self._child is not None:
            self._child.close()
            self._child = None


class _Child:
    def __init__(self) -> None:
        with ExitStack() as stack:
            # What an operator prints, on each of thousands of calls, must not bury the table.
            self._log = stack.enter_context(tempfile.TemporaryFile("a+b", buffering=0))
            notes = stack.enter_context(tempfile.TemporaryFile())
            self.progress = Progress(notes.fileno())
            self._connection, theirs = Pipe()
            stack.enter_context(self._connection)
            with theirs:
                shared = theirs.fileno(), notes.fileno()
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "opserve.checking", *map(str, shared)],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=self._log,
                    pass_fds=shared,
                    start_new_session=True,
                )
            self._resources = stack.pop_all()

    def ask(self, question: object, timeout: float) -> Any:
        self._log.truncate(0)
        with suppress(EOFError, ConnectionError):
            self._connection.send(question)
            seen, since = self.progress.raw(), time.monotonic()
            while not self._connection.poll(_POLL_SECONDS) and self._process.poll() is None:
                if (now := self.progress.raw()) != seen:
                    seen, since = now, time.monotonic()
                elif time.monotonic() - since > timeout:
                    raise _EndedError(Status.HUNG, f"hung for {timeout:g} s (--timeout)")
            if self._connection.poll():
                return self._connection.recv()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)
        code = self._process.returncode
        how = f"died of {signal.strsignal(-code)}" if code and code < 0 else f"exited with {code}"
        raise _EndedError(Status.CRASHED, how)

    def last_words(self) -> str:
        """The end of its standard error, where a failed assertion or an abort explains itself."""
        self._log.seek(max(0, os.fstat(self._log.fileno()).st_size - _LOG_BYTES))
        lines = self._log.read().decode(errors="replace").splitlines()[-_LOG_LINES:]
        return "".join(f"\n{line}" for line in lines)

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # with whatever the library started
        self._process.wait()
        self._resources.close()
