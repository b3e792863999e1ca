"""`lifeline`, in which each function that LIFELINE_TEST_BUGS names raises at its first calls."""

import inspect
import os
import pkgutil

from proxy.cli.main import main


def break_method(name, times):
    place, _, attribute = name.rpartition(".")
    owner = pkgutil.resolve_name(place)
    original, left = getattr(owner, attribute), iter(range(times))

    def fail_at_first():
        if next(left, None) is not None:
            raise ZeroDivisionError

    def call(*args, **kwargs):
        fail_at_first()
        return original(*args, **kwargs)

    async def call_and_wait(*args, **kwargs):
        fail_at_first()
        return await original(*args, **kwargs)

    setattr(owner, attribute, call_and_wait if inspect.iscoroutinefunction(original) else call)


if __name__ == "__main__":
    for bug in os.environ.pop("LIFELINE_TEST_BUGS").split():
        name, _, times = bug.partition("*")
        break_method(name, int(times or 1))
    main()
