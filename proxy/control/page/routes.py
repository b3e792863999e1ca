"""Puts the status page on the admin port."""

from proxy.control.admin.advice import reason_for
from proxy.control.page.demo import Demo
from proxy.control.page.files import read_files
from proxy.control.page.history import History
from proxy.control.parts import Parts


def add_status_page(parts: Parts) -> None:
    history = History(
        parts.fleet, parts.link.counters, lambda backend: parts.logs.redact(reason_for(backend))
    )
    parts.jobs.append(history.traffic.run)
    parts.admin_routes.add("GET", "/page/history", history.handle)
    _add_files(parts, "static")


def add_demo_controls(parts: Parts, url: str) -> None:
    """`url` is that of the main port."""

    def pid_of(name: str) -> int | None:
        return next((each.driver.pid for each in parts.roster.supervisors if each.backend.name == name), None)

    demo = Demo(parts.fleet, url, pid_of, parts.worker)
    parts.admin_routes.add("POST", "/page/demo/answer", demo.answer)
    parts.admin_routes.add("POST", "/page/demo/engines/{name}/{how}", demo.break_engine)
    # A later route replaces an earlier one, so extras.js, which is empty elsewhere, becomes the panel.
    _add_files(parts, "static/demo")


def _add_files(parts: Parts, directory: str) -> None:
    for name, file in read_files(directory).items():
        path = "/" if name == "index.html" else f"/page/{name}"
        parts.admin_routes.add("GET", path, file.handle, public=True)
