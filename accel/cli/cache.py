from typing import Annotated

import typer


def cache(
    clear: Annotated[
        bool, typer.Option("--clear", help="Remove all that accel wrote and no process is using.")
    ] = False,
) -> None:
    """Show or clear the cache of converted packages, compiled programs and CPU kernels."""
    from rich.filesize import decimal

    from accel import cache as store

    def size(entries: list[store.Entry]) -> str:
        return decimal(sum(entry.nbytes for entry in entries))

    folder = store.cache_folder()
    if clear:
        removed, kept = store.clear(folder)
        typer.echo(f"Removed {size(removed)} from {folder}")
        for entry in kept:
            typer.echo(f"Kept {entry.paths[0]}: it is in use or cannot be removed")
        return
    bound = store.size_bound()
    entries = store.list_entries(folder)
    typer.echo(f"{folder}: {size(entries)} of at most {decimal(bound)}")
    for kind, label in store.KINDS.items():
        own = [entry for entry in entries if entry.kind == kind and entry.nbytes]
        typer.echo(f"  {label}: {len(own)} ({size(own)})")
