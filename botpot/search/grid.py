"""Lazy grid search, in an order that covers the grid evenly if the search stops early."""

import math
from collections.abc import Iterator, Mapping

from botpot.pipelines.graph import Values
from botpot.pipelines.operator import Parameter


def iterate_grid(
    parameters: Mapping[str, Parameter], after: Values | None = None
) -> Iterator[Values]:
    """Yield each grid point once, starting with the successor of `after` if that is on the grid.

    Points are indexed in mixed radix. The index advances modulo `point_count` by a stride of about
    ``point_count / golden_ratio``. The stride is coprime to `point_count`, so no point repeats.

    >>> from botpot.pipelines.operator import integers
    >>> [point["n"] for point in iterate_grid({"n": integers(1, 5)})]
    [4, 2, 5, 3, 1]
    """
    grids = {name: parameter.grid for name, parameter in parameters.items()}
    point_count = math.prod(map(len, grids.values()))
    stride = (math.isqrt(5 * point_count**2) - point_count) // 2 or 1
    while math.gcd(stride, point_count) > 1:
        stride += 1
    point_index = 0
    if after and all(after[name] in grid for name, grid in grids.items()):
        for name, grid in reversed(grids.items()):
            point_index = point_index * len(grid) + grid.index(after[name])
    for _ in range(point_count):
        quotient = point_index = (point_index + stride) % point_count
        point = {}
        for name, grid in grids.items():
            quotient, value_index = divmod(quotient, len(grid))
            point[name] = grid[value_index]
        yield point
