"""Lending this process's operators to a server."""

from opserve.hosting.host import Host

__all__ = ["Host"]
