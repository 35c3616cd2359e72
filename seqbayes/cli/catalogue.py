"""`seqbayes list` and `seqbayes new`: the bundled scenarios."""

import contextlib
import shutil
import tomllib
from pathlib import Path
from typing import Annotated

import typer

from seqbayes.cli.terminal import show
from seqbayes.errors import ScenarioError, suggest
from seqbayes.scenario.scenario import bundled


def list_scenarios() -> None:
    """List the bundled scenarios."""
    titles = {name: tomllib.loads(path.read_text(encoding="utf-8"))["title"] for name, path in bundled().items()}
    show(f"{name:<{max(map(len, titles))}}  {title}" for name, title in titles.items())


def new(
    name: Annotated[str, typer.Argument(help="A bundled scenario.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to put the copy.")],
) -> None:
    """Copy a bundled scenario and its data, to start from."""
    from seqbayes.tables import atomic_output

    scenarios = bundled()
    if name not in scenarios:
        raise ScenarioError(f'there is no bundled scenario "{name}". {suggest(name, scenarios)}')
    source = scenarios[name]
    data = tomllib.loads(source.read_text(encoding="utf-8"))["data"]
    files = [source.name, *(data[key] for key in ("path", "join") if key in data)]
    for file in files:
        if (folder / file).exists():
            raise ScenarioError(f"{folder / file} already exists, and is left as it is. Choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as drafts:  # all of the files, or none
        for file in files:
            shutil.copyfile(source.parent / file, drafts.enter_context(atomic_output(folder / file, [])))
    show([f"Wrote {', '.join(files)} in {folder}. Run it with: seqbayes run {folder / source.name}"])
