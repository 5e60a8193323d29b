"""The configs, recipes and sample data that ship with Retort."""

from pathlib import Path

PREFIX = "bundled:"
_PACKAGE = Path(__file__).resolve().parents[1]


def folder(name: str) -> Path:
    """A wheel holds configs/ and recipes/ inside the package; a checkout holds them beside it."""
    return _PACKAGE / name if (_PACKAGE / name).is_dir() else _PACKAGE.parent / name


def recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(folder("recipes").glob("*.yaml"))}


def locate(name: str) -> Path:
    """The file that a config names: a path, or `bundled:NAME` for sample data."""
    if name.startswith(PREFIX):
        return folder("recipes") / "data" / name.removeprefix(PREFIX)
    return Path(name).expanduser()
