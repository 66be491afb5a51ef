"""What every worker must have loaded, and giving it to a new process."""

from dataclasses import dataclass, field

from opserve.core.devices import serves
from opserve.libraries import Source
from opserve.models.definition import Definition
from opserve.workers.process import Process
from opserve_client.errors import DeadlineError, OpServeError, WorkerCrashedError

_LOAD_GRACE_SECONDS = 5  # a library's first load may also compile the trampoline


def load_seconds(call_timeout: float) -> float:
    return call_timeout + _LOAD_GRACE_SECONDS


@dataclass
class Stock:
    call_timeout: float
    sources: dict[str, Source] = field(default_factory=dict)
    models: dict[str, Definition] = field(default_factory=dict)

    async def replay(self, process: Process, device: str) -> dict[str, str]:
        """Returns why each library or model that it serves without did not load."""
        seconds = load_seconds(self.call_timeout)
        sources: list[Source] = []
        models: set[str] = set()
        libraries_lacked: dict[str, str] = {}
        models_lacked: dict[str, str] = {}
        while True:  # since a load may be under way
            if sources != (sources := list(self.sources.values())):
                allowed = seconds * (1 + len(sources))
                reply = await process.call("serve_libraries", {"sources": sources}, allowed)
                libraries_lacked = reply.value
            elif name := next((name for name in self.models if name not in models), None):
                models.add(name)
                try:
                    if serves(device, (definition := self.models[name]).device):
                        await process.call("load_model", {"definition": definition}, seconds)
                except (WorkerCrashedError, DeadlineError):
                    raise
                except OpServeError as error:
                    models_lacked[f"model {name}"] = str(error)
            else:
                return libraries_lacked | models_lacked
