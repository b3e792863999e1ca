"""`lifeline`, in which each `PLACE*N` that LIFELINE_TEST_BUGS lists raises at its first N calls."""

import os
from functools import partial
from itertools import repeat

from proxy.cli.main import main
from tests.harness.bugs import plant

if __name__ == "__main__":
    for bug in os.environ.pop("LIFELINE_TEST_BUGS").split():
        place, _, times = bug.partition("*")
        plant(place, partial(next, repeat(True, int(times or 1)), False))
    main()
