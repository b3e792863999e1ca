"""A worker's copy of the quarantine."""

from dataclasses import replace

from proxy.apis.errors import ProxyError
from proxy.link.messages import Quarantined, QuarantineList, Refused
from proxy.link.quarantine import Quarantine, QuarantineEntry
from proxy.worker.copies.connection import ControlConnection


class QuarantineCopy(Quarantine):
    def __init__(self, control: ControlConnection) -> None:
        super().__init__()
        self._control = control
        self._unconfirmed: dict[
            str, QuarantineEntry
        ] = {}  # They were added here, and control has yet to list them.
        control.on(QuarantineList, self._on_list)
        control.on_new_control(self._repeat)

    def add(self, entry: QuarantineEntry) -> None:
        super().add(replace(entry, body=None))
        self._unconfirmed[entry.fingerprint] = entry
        self._control.send(Quarantined(entry))

    def refuse(self, entry: QuarantineEntry) -> ProxyError:
        self._control.send(Refused(entry.fingerprint))
        return entry.refusal()

    def _on_list(self, listed: QuarantineList) -> None:
        for entry in listed.entries:
            self._unconfirmed.pop(entry.fingerprint, None)
        self.replace_all([*listed.entries, *self._unconfirmed.values()])

    def _repeat(self) -> None:
        for entry in self._unconfirmed.values():
            self._control.send(Quarantined(entry))
