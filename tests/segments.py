"""Does for the emulator what segments.cuh does, from the constants that a kernel gets for it."""

import numpy as np
from host import run_function

from jax_cutlass.backends.segments import constants
from jax_cutlass.epilogue import rounds

_COMBINE = {"segment_sum": np.add, "segment_max": np.maximum, "segment_min": np.minimum}


def repeated(table, items, columns):
    """A table's item for each of the matrix's columns."""
    assert items.strides[-1] == items.itemsize and not any(x % min(table.load_bytes, 16) for x in items.strides[:-1])
    return items[..., np.arange(columns) % table.period // (1 + table.is_paired)]


def run(kernel, ports, given):
    """Runs the function once for each round of totals, on the inputs that the kernel reads then, and once more."""
    graph, acc = kernel.graph, given["acc0"]
    columns = 32 if ports is kernel.finish_ports else kernel.resources.shape.warp_columns
    own = constants(graph, kernel.problem.demands.segments, columns, ports)
    width, distance, index = own["SegmentWidth"], own["PartnerDistance"], np.arange(acc.shape[-1])
    assert columns % width == 0 and (len(index) < width if own["SegmentMasked"] else len(index) % width == 0)

    side = index // max(distance, 1) % 2 == 1
    given = given | {"side": side, "partner": acc[..., np.where(side, index - distance, index + distance)]}
    totals = rounds.totals(graph)
    given |= {f"totals[{total}]": np.nan for total in range(len(totals))}
    early = [port for bit, port in enumerate(ports) if own["EarlyPorts"] >> bit & 1]
    assert not any(port.mapped for port in early)
    unread = {name: 0 for port in ports if port not in early for name in port.members}
    for current in sorted({*totals.values()}):
        terms = run_function(graph, given | unread)
        for total, node in enumerate(totals):
            if totals[node] == current:
                parts = terms[f"terms[{total}]"].reshape(*acc.shape[:-1], -1, min(width, len(index)))
                given[f"totals[{total}]"] = _COMBINE[graph.nodes[node].op].reduce(parts, -1)[..., index // width]
    return run_function(graph, given)
