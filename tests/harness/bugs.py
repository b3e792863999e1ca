"""Plants bugs in Lifeline from outside, so that its own code needs no hooks for them."""

import inspect
import pkgutil


def plant(place, is_due):
    """The method at `module:Class.name` raises whenever `is_due()` holds."""
    owner, _, method = place.rpartition(".")
    holder = pkgutil.resolve_name(owner)
    original = getattr(holder, method)

    def call(*args, **kwargs):
        if is_due():
            raise ZeroDivisionError(place)
        return original(*args, **kwargs)

    async def call_and_wait(*args, **kwargs):
        return await call(*args, **kwargs)

    setattr(holder, method, call_and_wait if inspect.iscoroutinefunction(original) else call)
