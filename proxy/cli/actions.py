"""The commands that change something: each asks the admin API, and then watches it happen."""

from proxy.cli.admin_client import AdminClient
from proxy.cli.screen import CommandError, Exit, Json, say
from proxy.cli.status import describe_state
from proxy.cli.waiting import Patience, Wait, seconds, waiting

NAMES_SHOWN = 10


def drain(client: AdminClient, name: str | None, timeout: str | None, patience: Patience) -> None:
    name = _choose(client, name)
    answer = client.post("backends", name, "drain", timeout=seconds(timeout, "--timeout"))
    say(answer["detail"])
    if not patience.waits:
        return
    with waiting(patience, f"{name} stays drained until `lifeline undrain {name}`.") as wait:
        while backend := client.find("backends", name):
            if "operator" not in backend["drains"]:
                raise CommandError(f"someone has undrained {name}.")
            if not backend["in_flight"]:
                say(f"{name} is idle.")
                return
            wait.go_on(f"{name}: {backend['in_flight']} in flight", "draining")
    say(f"{name} has left the fleet.")


def undrain(client: AdminClient, name: str | None) -> None:
    say(client.post("backends", _choose(client, name), "undrain")["detail"])


def restart(
    client: AdminClient,
    name: str | None,
    timeout: str | None,
    patience: Patience,
    *,
    every: bool,
    force: bool,
) -> None:
    move_after = seconds(timeout, "--timeout")
    path = ("restarts",) if every else ("backends", _choose(client, name, ", or give --all"), "restart")
    begun = client.post(*path, timeout=move_after, force=force)
    say(begun["detail"])
    if patience.waits:
        _await_restart(client, begun["id"], patience)


def cancel_restarts(client: AdminClient, name: str | None) -> None:
    running = [
        each
        for each in client.get("status")["restarts"]
        if each["state"] == "running" and any(name in (None, step["backend"]) for step in each["steps"])
    ]
    for each in running:
        say(client.delete("restarts", each["id"])["detail"])
    if not running:
        say("No restart is under way.")


def reset(client: AdminClient, name: str | None, patience: Patience) -> None:
    name = _choose(client, name)
    answer = client.post("backends", name, "reset")
    say(answer["detail"])
    if not patience.waits:
        return
    with waiting(patience, f"{name} goes on starting.") as wait:
        # It shows its old state until its driver has acted.
        while backend := client.find("backends", name):
            if backend["state"] in ("ready", "draining", "sleeping"):
                say(f"{name} is {backend['state']}.")
                return
            incident, before = backend["incident"], answer["backend"]["incident"]
            if incident and (before is None or incident["id"] != before["id"]) and backend["state"] != "dead":
                raise CommandError(
                    f"{name} did not start: {incident['title']}. See `lifeline incidents {incident['id']}`."
                )
            if backend["driver_error"]:
                raise CommandError(f"{name} did not start: {backend['driver_error']}.")
            _show_start(backend, wait, "")
    raise CommandError(f"{name} has left the fleet. `lifeline status` shows what has taken its place.")


def set_pause(client: AdminClient, *, paused: bool) -> None:
    say(client.post("pause" if paused else "resume")["detail"])


def reload(client: AdminClient, timeout: str | None, patience: Patience, *, force: bool) -> None:
    answer = client.post("reload", timeout=seconds(timeout, "--timeout"), force=force)
    say(f"Reloaded. Changed now: {', '.join(answer['changed']) or 'no setting'}.")
    if answer["needs_restart"]:
        say(f"These change only when Lifeline restarts: {', '.join(answer['needs_restart'])}.")
    for warning in answer["warnings"]:
        say(f"Warning: {warning}.")
    if answer["restart"]:
        say(client.get("restarts", answer["restart"])["detail"])
        if not patience.waits:
            return
        _await_restart(client, answer["restart"], patience)
    if outdated := client.get("status")["last_reload"]["outdated"]:
        raise CommandError(f"the new settings are not in force for {', '.join(outdated)}.")


def _await_restart(client: AdminClient, restart_id: str, patience: Patience) -> None:
    with waiting(patience, "the restart goes on. `lifeline restart --cancel` ends it.") as wait:
        ended = _follow_restart(client, restart_id, wait)
    if ended["state"] != "done":
        raise CommandError(ended["detail"])
    say(ended["detail"])


def _follow_restart(client: AdminClient, restart_id: str, wait: Wait) -> Json:
    told: set[str] = set()
    while True:
        latest = client.get("restarts", restart_id)
        for step in latest["steps"]:
            if step["state"] in ("done", "skipped") and step["backend"] not in told:
                told.add(step["backend"])
                say(f"{step['backend']}: {'skipped: ' if step['state'] == 'skipped' else ''}{step['detail']}")
        if latest["state"] != "running":
            return latest
        place = f"[{len(told) + 1}/{len(latest['steps'])}] "
        current = next((step for step in latest["steps"] if step["state"] in ("draining", "starting")), None)
        if current is None:
            wait.go_on("waiting for its turn", None)
            continue
        # An evicted pod leaves the fleet, and its replacement joins under another name.
        if (backend := client.find("backends", current["backend"])) is None:
            wait.go_on(f"{place}{current['backend']}: waiting for its replacement", (place, "gone"))
        elif current["state"] == "draining":
            wait.go_on(f"{place}{backend['name']}: draining, {backend['in_flight']} in flight", place)
        else:
            _show_start(backend, wait, place, current["detail"])


def _show_start(backend: Json, wait: Wait, place: str, aside: str = "") -> None:
    name, state, loading = backend["name"], backend["state"], backend["loading"]
    what = "stopping the old engine" if state == "restarting" else describe_state(backend)
    wait.go_on(
        f"{place}{name}: {aside and f'{aside}: '}{what}", (name, state, aside, loading and loading["phase"])
    )


def _choose(client: AdminClient, name: str | None, otherwise: str = "") -> str:
    if name is not None:
        return name
    names: list[str] = [backend["name"] for backend in client.get("status")["backends"]]
    if len(names) == 1:
        return names[0]
    shown = ", ".join(names[:NAMES_SHOWN]) + (", ..." if len(names) > NAMES_SHOWN else "")
    raise CommandError(f"name a backend ({shown or 'there is none'}){otherwise}.", Exit.USAGE)
