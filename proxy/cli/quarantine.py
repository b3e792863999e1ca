"""`lifeline quarantine`."""

from proxy.cli import tables
from proxy.cli.admin_client import AdminClient
from proxy.cli.output import local_time, print_json, print_line

_COLUMNS = ("fingerprint", "route", "cause", "until", "refused", "request_id")


def show_or_release(client: AdminClient, release: str | None, *, as_json: bool) -> None:
    answer = client.get("quarantine") if release is None else client.delete("quarantine", release)
    if as_json:
        print_json(answer)
    elif release is not None:
        print_line(f"Released {answer['fingerprint']}.")
    elif not answer["quarantine"]:
        print_line("No request is in quarantine.")
    else:
        entries = (entry | {"until": local_time(entry["until"])} for entry in answer["quarantine"])
        rows = ([entry[name] for name in _COLUMNS] for entry in entries)
        tables.show(tables.table(_COLUMNS, rows), wrap=False)
