"""Served operators, instances and graphs inside PyTorch. It needs the extra `torch`."""

from opserve_client.torch._function import function
from opserve_client.torch._module import Module

__all__ = ["Module", "function"]
