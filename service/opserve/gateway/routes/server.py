"""The server's description of itself."""

from pydantic import BaseModel, Field

from opserve.gateway.routing import CallParameter, new_router
from opserve.workers import machine
from opserve.workers.messages import Document
from opserve.workers.settings import Limits
from opserve_client._version import __version__

router = new_router("server")


class Worker(BaseModel):
    pid: int | None = Field(description="Null while it is being replaced")
    device: str
    threads: int
    handles: int
    handle_bytes: int
    pending: int = Field(description="Calls that are running or queued")
    restarts: int
    memory_bytes: int | None = Field(description="Resident")
    node: str | None = Field(description="Its Ray node")
    draining: bool
    failures: dict[str, str] = Field(description="Why it lacks a library or model")


class Server(BaseModel):
    version: str
    limits: Limits
    workers: list[Worker]


@router.get("/server", response_model=Server)
async def describe_server(call: CallParameter) -> Document:
    service = call.service
    return {
        "version": __version__,
        "limits": vars(service.settings.limits),
        "workers": [
            {
                "pid": worker.pid,
                "device": worker.device,
                "threads": service.threads,
                "handles": service.ledger.count(worker),
                "handle_bytes": worker.held,
                "pending": worker.pending,
                "restarts": worker.generation,
                "memory_bytes": worker.pid and machine.resident_bytes(worker.pid),
                "node": None,
                "draining": False,
                "failures": worker.failures,
            }
            for worker in service.pool.workers
        ],
    }
