"""Memory measurement for the benchmarks."""

import psutil


def get_tree_memory_bytes(process):
    """Return the summed resident set size of `process` and its descendants.

    Shared pages count once per process. The result is 0 if a process exits during the measurement.
    """
    try:
        processes = [process, *process.children(recursive=True)]
        return sum(member.memory_info().rss for member in processes)
    except psutil.Error:
        return 0
