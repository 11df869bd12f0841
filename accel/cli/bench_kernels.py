from pathlib import Path
from typing import Annotated

import typer


def kernels(
    shape: Annotated[
        list[str] | None,
        typer.Option(
            help="A sweep's name (see --list), or KERNEL:FIELD=VALUE,... such as "
            "paged_attention:model=llama-3.1-8b,batch=1/32,context=2048. May be repeated."
        ),
    ] = None,
    impl: Annotated[
        list[str] | None,
        typer.Option(
            help="A backend, a peer, or MODULE:FUNCTION for a kernel of your own. May be repeated. "
            "By default our fast backends and every installed peer."
        ),
    ] = None,
    list_shapes: Annotated[bool, typer.Option("--list", help="Print the shapes and run nothing.")] = False,
    static: Annotated[bool, typer.Option("--static", help="Report what the kernels compile to. Needs no GPU.")] = False,
    arch: Annotated[
        list[int] | None, typer.Option(help="Targets of --static. By default 80, 86, 89, 90, 100 and 120.")
    ] = None,
    tune: Annotated[
        bool,
        typer.Option("--tune", help="Search for the best tile settings on this GPU and save them. A rerun resumes."),
    ] = False,
    repeats: Annotated[int, typer.Option(min=3, help="Timed calls of each implementation.")] = 20,
    seconds: Annotated[float | None, typer.Option(min=0, help="Start no new measurement after this long.")] = None,
    host_clock: Annotated[
        bool, typer.Option("--host-clock", help="Time a GPU from the host, dispatch included, and not by its profiler.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Also write the JSON to this file.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Plot rates by size, and rooflines (.png, .svg, .pdf).")] = None,
) -> None:
    """Check kernels against their reference, then time them. The exit status is 1 if one of ours or yours fails."""
    from accel.bench.kernels import command

    modes = [mode for mode, chosen in (("list", list_shapes), ("static", static), ("tune", tune)) if chosen]
    if len(modes) > 1:
        raise typer.BadParameter(f"--{modes[0]} and --{modes[1]} do not go together")
    mode = modes[0] if modes else "time"
    for flag, value, allowed in (
        ("arch", arch, ["static"]),
        ("plot", plot, ["time"]),
        ("impl", impl, ["time", "static"]),
    ):
        if value and mode not in allowed:
            raise typer.BadParameter(f"--{flag} has no meaning " + (f"with --{mode}" if modes else "without --static"))

    if mode == "list":
        typer.echo(command.listing(shape or []))
        return
    if mode == "static":
        report = command.static(shape or [], impl or [], arch or [80, 86, 89, 90, 100, 120], output)
    elif mode == "tune":
        report = command.tune(shape or [], repeats, seconds, host_clock, output)
    else:
        report = command.time(shape or [], impl or [], repeats, seconds, host_clock, output, plot)
    typer.echo(report.json() if as_json else report.text)
    raise typer.Exit(1 if report.failed else 0)
