"""What the author of an operator imports. Everything below this module is private."""

from opserve.core.authoring import Declaration, Graph, graph_pass, op, partitioner, subgraph_op
from opserve.core.context import Context
from opserve.core.selection import Selector
from opserve.hosting import Host
from opserve_client._symbols.nodes import Node, Output
from opserve_client._version import __version__
from opserve_client.sparse import Csr, RowSparse

__all__ = [
    "Context",
    "Csr",
    "Declaration",
    "Graph",
    "Host",
    "Node",
    "Output",
    "RowSparse",
    "Selector",
    "__version__",
    "graph_pass",
    "op",
    "partitioner",
    "subgraph_op",
]
