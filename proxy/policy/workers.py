"""How many workers to run."""

import math

from proxy.config import Settings

ENGINES_PER_WORKER = 2
MOST_BY_DEFAULT = 8


def default_workers(settings: Settings, cpus: float) -> int:
    """Half of the CPUs are left to control and the engines. A fleet that is discovered may have any size."""
    if settings.sidecar.dir:
        return 1
    is_open_ended = settings.kubernetes.selector or any(backend.dns for backend in settings.backends)
    wanted = MOST_BY_DEFAULT if is_open_ended else math.ceil(len(settings.backends) / ENGINES_PER_WORKER)
    return max(min(wanted, int(cpus // 2), MOST_BY_DEFAULT), 1)
