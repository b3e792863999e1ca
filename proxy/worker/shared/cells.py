"""Where the limits are in the table. Two releases share it during an upgrade, so no cell may move."""

# Of a process.
HELD = 8
BODY_BYTES = 9
QUEUED = 10  # Without the rescues, which `admission.max_queued` does not bound.
LONGEST_LINE = 11
LONGEST_LINES_CLIENT = 12  # A checksum of its name.
ANSWER_BYTES = 13
BEHIND_BYTES = 14  # The part of those that is for clients who are behind.
BEHIND_SINCE = 15  # The earliest of their last reads. Zero if none is behind.
RETRY_BUDGET_COLUMN = 2

# Of a backend, or of a key.
REQUESTS = 8

# Of a backend.
RESCUES = 9  # The permits that are out.
WAITING = 10  # The queued requests that would take room on it.
TURN_AT, ARRIVED_AT, CLIENT = 11, 12, 13  # The turn of the first of them.
