"""`lifeline drill`: its flags, its signals and its table."""

import signal
import sys
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from proxy.drill.plan import Plan
    from proxy.drill.report import Report

_SIMULATOR = [sys.executable, "-P", "-m", "proxy.sim", "--token-delay", "0.01"]
_HEADINGS = ("Whole", "Failed", "Damaged", "Rescued", "Detect", "Longest gap", "Recover")
_FAULT_WIDTH, _LEAST_WIDTH = 12, 7


def drill(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND...]", help="An engine's command, as for `run`.")
    ] = None,
    fault: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="kill-server, kill-core, term-core, freeze-core or kill-all. Repeatable.  [default: all]",
        ),
    ] = None,
    replicas: Annotated[
        int | None,
        typer.Option(min=1, max=64, help="How many engines.  [default: 2, or 1 if GPUs are short]"),
    ] = None,
    clients: Annotated[int, typer.Option(min=1, max=256, help="How many requests at once.")] = 16,
    any_text: Annotated[
        bool, typer.Option("--any-text", help="Check only each answer's form and length, not its words.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Break engines under load, and check that no client noticed.

    It starts its own engines, simulated unless a command is given, and touches no other. Exits with 1 if an
    answer was lost or an engine stayed down, and with 2 if the drill could not be run or a fault hit nothing.

    \b
    lifeline drill
    lifeline drill --fault kill-core -- vllm serve Qwen/Qwen3-8B
    LIFELINE_RESUME__MODE=off lifeline drill    # see it fail
    """
    import msgspec

    from proxy.config import ConfigError
    from proxy.diagnose.lines import printable
    from proxy.drill.plan import DrillError, Plan, choose_faults, default_replicas
    from proxy.engine.command_line import read_command

    try:
        engine = read_command(command) if command else _SIMULATOR
        replicas = replicas or default_replicas(engine)
        plan = Plan(
            command=engine,
            is_simulated=not command,
            replicas=replicas,
            faults=choose_faults(fault or (), replicas),
            clients=clients,
            compare_text=not any_text,
        )
        report = _run_until_signalled(plan)
    except (ConfigError, DrillError) as error:
        for line in str(error).splitlines():
            typer.echo(f"lifeline: {printable(line)}", err=True)
        raise typer.Exit(2) from None
    typer.echo(msgspec.json.encode(report) if as_json else _table(report, plan))
    raise typer.Exit(report.exit_status)


def _run_until_signalled(plan: "Plan") -> "Report":
    import asyncio

    import uvloop

    from proxy.drill.run import run_drill

    received = []

    async def run() -> "Report":
        task = asyncio.create_task(run_drill(plan, lambda line: typer.echo(line, err=True)))

        def stop(number: int) -> None:
            received.append(number)
            task.cancel()

        is_under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            if not (number is signal.SIGHUP and is_under_nohup):
                asyncio.get_running_loop().add_signal_handler(number, stop, number)
        return await task

    try:
        return uvloop.run(run())
    except asyncio.CancelledError:
        raise typer.Exit(128 + received[0]) from None


def _table(report: "Report", plan: "Plan") -> str:
    from proxy.diagnose.lines import printable

    def row(name: str, *cells: object) -> str:
        widths = (max(len(heading), _LEAST_WIDTH) + 2 for heading in _HEADINGS)
        return name.ljust(_FAULT_WIDTH) + "".join(map(str.rjust, map(str, cells), widths))

    lines = ["", row("Fault", *_HEADINGS)]
    for each in report.faults:
        times = each.detect_seconds, each.longest_gap_seconds, each.recover_seconds
        shown = ("never" if seconds is None else f"{seconds:.2f} s" for seconds in times)
        lines.append(row(each.fault, each.whole, each.failed, each.damaged, each.rescued, *shown))
    lines.append("")
    lines += [f"{each.fault}: {printable(problem)}" for each in report.faults for problem in each.problems]
    if not report.text_compared:
        why = ": the engines' own answers vary without any fault" if plan.compare_text else ""
        lines.append(f"Only each answer's form and length were checked{why}.")
    elif not report.simulated and any(each.damaged for each in report.faults):
        lines.append("On a GPU, rounding alone can change a resumed answer's words. --any-text allows that.")
    whole = sum(each.whole for each in report.faults)
    total = whole + sum(each.failed + each.damaged for each in report.faults)
    verdict = ("Passed", "FAILED", "Inconclusive")[report.exit_status]
    lines.append(f"{verdict}: {whole} of {total} answers were whole. The drill took {report.seconds:.0f} s.")
    return "\n".join(lines)
