"""Keeps the settings in force for the next control, since the files may no longer hold them."""

import pickle

from proxy.control import saved
from proxy.control.reloading import Reading
from proxy.link.member import Member

_NAMES = ("earlier-settings", "settings")  # Oldest first.


def save_settings(member: Member, reading: Reading) -> None:
    packed = member.root.generation, member.live.pack(), pickle.dumps(reading)
    saved.save(member.root, "settings", packed)


def restore_settings(member: Member) -> Reading | None:
    """None if they are still the launcher's. A new generation begins with what it has read itself."""
    root, packed = member.root, None
    for found in filter(None, [saved.load(root, name, tuple[int, bytes, bytes]) for name in _NAMES]):
        if found[0] == root.generation:
            packed = found
        elif found[0] < root.generation:  # For the control that returns if this upgrade fails.
            saved.save(root, "earlier-settings", found)
    if packed is None:
        return None
    saved.save(root, "settings", packed)
    member.live.unpack(packed[1])
    for secret in member.live.credentials.secrets:
        member.logs.keep_secret(secret)
    reading: Reading = pickle.loads(packed[2])
    return reading
