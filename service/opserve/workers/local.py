"""Workers on the gateway's own machine."""

from opserve.workers import machine
from opserve.workers.budget import Budget
from opserve.workers.child import Child
from opserve.workers.process import Platform, Process
from opserve.workers.segments import Segments
from opserve.workers.settings import Config, Settings

_MOST_WORKERS_PER_CORE = 8


class Local(Platform):
    is_local = True

    def __init__(self, settings: Settings, segments: Segments, budget: Budget) -> None:
        self._segments, self._budget = segments, budget
        cores, gpus = machine.usable_cores(), machine.count_gpus()
        workers, self.threads = machine.share_cores(cores, settings.workers, settings.threads)
        self.devices = ["cpu"] * workers + [f"gpu:{index}" for index in range(gpus)]
        self._most = {"cpu": max(workers, _MOST_WORKERS_PER_CORE * cores), "gpu": gpus}

    def most_workers(self, kind: str) -> int:
        return self._most[kind]

    async def spawn(self, config: Config) -> Process:
        return await Child.spawn(config, self._segments, self._budget)
