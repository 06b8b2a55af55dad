"""Read a sweep file as YAML, remembering the line of each key so that an error can point to it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.scalarbool import ScalarBoolean

from hpo.errors import InputError

# These are far above any real sweep file. They keep a hostile one from using up the memory or the stack.
MAX_BYTES = 100_000
MAX_DEPTH = 20
MAX_VALUES = 100_000  # with aliases expanded


def is_sweep_file(path: Path) -> bool:
    """Return whether a path has the suffix of a sweep file."""
    return path.suffix.lower() in (".yaml", ".yml")


def read_document(path: Path) -> dict[Any, Any]:
    """Parse a sweep file. Give the result to `plain_settings` for its values, and to `line_of` for its lines."""
    content = _read_bytes(path)
    try:
        _refuse_deep_nesting(content, path)
        document = YAML().load(content)
    except MarkedYAMLError as error:
        raise InputError(f"{path}, line {error.problem_mark.line + 1}: not valid YAML: {error.problem}") from None
    except (YAMLError, ValueError) as error:
        raise InputError(f"{path}: not valid YAML in UTF-8 or UTF-16: {error}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path}: expected keys such as `data:` and `models:`. `hpo init` writes an example.")
    return document


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit for a sweep file, {MAX_BYTES:,} bytes.")
    return content


def _refuse_deep_nesting(content: bytes, path: Path) -> None:
    """Check the depth from the parser's events, because loading the document would recurse that deep."""
    depth = 0
    for event in YAML().parse(content):
        if isinstance(event, events.CollectionStartEvent):
            depth += 1
        elif isinstance(event, events.CollectionEndEvent):
            depth -= 1
        if depth > MAX_DEPTH:
            raise InputError(f"{path}, line {event.start_mark.line + 1}: nested deeper than {MAX_DEPTH} levels.")


def plain_settings(document: dict[Any, Any], path: Path) -> dict[str, Any]:
    """Return a copy of a document made of ordinary dicts, lists and scalars, with its aliases expanded."""
    n_values = 0

    def copy(node: Any, depth: int) -> Any:
        nonlocal n_values
        n_values += 1
        if n_values > MAX_VALUES or depth > MAX_DEPTH:
            raise InputError(f"{path}: its aliases expand past {MAX_VALUES:,} values or {MAX_DEPTH} levels.")
        if isinstance(node, dict):
            return {str(key): copy(value, depth + 1) for key, value in node.items()}
        if isinstance(node, list):
            return [copy(value, depth + 1) for value in node]
        return _plain_scalar(node)

    settings: dict[str, Any] = copy(document, depth=0)
    return settings


def _plain_scalar(node: object) -> object:
    """Return a scalar without the parser's own subclass. Dates and other such values become text."""
    if node is None or isinstance(node, bool):
        return node
    if isinstance(node, ScalarBoolean):  # one with an anchor; it is a subclass of int
        return bool(node)
    if isinstance(node, int):
        return int(node)
    if isinstance(node, float):
        return float(node)
    return str(node)


def line_of(document: dict[Any, Any], where: Sequence[object]) -> int:
    """Return the line, counted from 1, of the last key along the path `where` that the document has."""
    line = 0
    node = document
    for key in where:
        positions = _key_positions(node)
        if key not in positions:
            break
        line = positions[key][0]
        node = node[key]
    return line + 1


def _key_positions(node: object) -> dict[object, Sequence[int]]:
    """Return the line and column that the parser noted for each key of a mapping, or each index of a list."""
    notes = getattr(node, "lc", None)
    return getattr(notes, "data", None) or {}
