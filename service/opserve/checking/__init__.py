"""Testing a library's operators against themselves, in a process that they are free to crash."""

from opserve.checking.reports import Check, Hints, Report, Request, Status
from opserve.checking.supervisor import Supervisor

__all__ = ["Check", "Hints", "Report", "Request", "Status", "Supervisor"]
