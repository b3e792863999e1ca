"""A backend's states and the transitions between them."""

from enum import StrEnum


class State(StrEnum):
    STARTING = "starting"
    READY = "ready"
    SUSPECT = "suspect"
    DEAD = "dead"
    RESTARTING = "restarting"
    DRAINING = "draining"
    SLEEPING = "sleeping"
    FAILED = "failed"


# The engine has answered, and is not known to have died since.
UP = frozenset({State.READY, State.SUSPECT, State.SLEEPING})
# The engine has died, and no new one is known to be starting.
DOWN = frozenset({State.DEAD, State.RESTARTING, State.FAILED})

TRANSITIONS = {
    State.STARTING: {State.READY, State.DEAD, State.RESTARTING, State.FAILED, State.DRAINING},
    State.READY: {State.SUSPECT, State.SLEEPING, State.DEAD, State.RESTARTING, State.DRAINING},
    State.SUSPECT: {State.READY, State.SLEEPING, State.DEAD, State.RESTARTING, State.DRAINING},
    State.SLEEPING: {State.READY, State.SUSPECT, State.DEAD, State.RESTARTING, State.DRAINING},
    State.DEAD: {State.RESTARTING, State.READY, State.FAILED, State.DRAINING},
    State.RESTARTING: {State.STARTING, State.FAILED, State.DRAINING},
    State.FAILED: {State.STARTING, State.DRAINING},
    State.DRAINING: set(),
}


class IllegalTransitionError(Exception):
    pass


def check_transition(old: State, new: State) -> None:
    if new not in TRANSITIONS[old]:
        raise IllegalTransitionError(f"a backend cannot go from {old} to {new}")
