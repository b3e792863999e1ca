"""Keeps the settings in force for the next control, since the files may no longer hold them."""

import pickle

from proxy.control import saved
from proxy.control.reloading import Reading
from proxy.link.member import Member


def save_settings(member: Member, reading: Reading) -> None:
    packed = member.root.generation, member.live.pack(), pickle.dumps(reading)
    saved.save(member.root, "settings", packed)


def restore_settings(member: Member) -> Reading | None:
    """None if they are still the launcher's. A new generation begins with what it has read itself."""
    packed = saved.load(member.root, "settings", tuple[int, bytes, bytes])
    if packed is None or packed[0] != member.root.generation:
        return None
    member.live.unpack(packed[1])
    for secret in member.live.credentials.secrets:
        member.logs.keep_secret(secret)
    reading: Reading = pickle.loads(packed[2])
    return reading
