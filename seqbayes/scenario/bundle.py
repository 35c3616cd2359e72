"""The scenarios that ship with seqbayes. Each is a file NAME.toml, with any data beside it."""

from pathlib import Path

from seqbayes.errors import ScenarioError, suggest

# A wheel holds them inside the package; a checkout, at its top.
FOLDERS = (Path(__file__).parent / "bundled", Path(__file__).parents[2] / "scenarios")


def bundled() -> dict[str, Path]:
    folder = next(folder for folder in FOLDERS if folder.is_dir())
    return {path.stem: path for path in sorted(folder.glob("*.toml"), key=lambda path: path.stem)}


def find(scenario: str | Path) -> Path:
    """A file, or failing that the bundled scenario of that name."""
    path = Path(scenario)
    if path.exists() and not path.is_dir():
        return path
    names = bundled()
    if str(scenario) in names:
        return names[str(scenario)]
    hint = "Check the path." if path.suffix or len(path.parts) > 1 else suggest(scenario, names)
    raise ScenarioError(f'"{scenario}" is neither a file nor a bundled scenario. {hint}')
