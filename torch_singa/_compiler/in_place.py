"""Gives back the writes in place that tracing has turned into copies, such as those to a static key-value cache."""

import collections

import torch
from torch.fx import Graph, Node

from torch_singa._compiler import traced

aten = torch.ops.aten

IN_PLACE_FORMS = {
    aten.index_add.default: aten.index_add_.default,
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_put.default: aten.index_put_.default,
    aten.scatter.src: aten.scatter_.src,
}


def write_in_place(graph: Graph) -> None:
    """`x.copy_(op(x, ...))` becomes `op_(x, ...)` if nothing else sees the old value or keeps the new one."""
    inputs = graph.find_nodes(op="placeholder")
    sharers = collections.Counter(storage for node in inputs for storage in traced.storages_of([node]))
    returned = traced.storages_of(graph.output_node().all_input_nodes)
    for copy in graph.find_nodes(op="call_function", target=aten.copy_.default):
        table, write = copy.args[:2]
        if not (isinstance(table, Node) and isinstance(write, Node) and write.target in IN_PLACE_FORMS):
            continue
        if (
            table.op == "placeholder"
            and write.args[0] is table
            and set(table.users) == {write, copy}
            and not copy.users
            and all(sharers[storage] == 1 for storage in traced.storages_of([table]))
            and not traced.storages_of([write]) & returned
            and (order := traced.memory_order(table.meta["val"])) is not None
            and order == traced.memory_order(write.meta["val"])
        ):
            write.target = IN_PLACE_FORMS[write.target]
            graph.erase_node(copy)
