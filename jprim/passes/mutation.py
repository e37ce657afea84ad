"""Repeats on the caller's dicts, lists and objects what a traced function did to its copies."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax

from jprim.passes import tracing

# The keys that lead from the arguments to something inside them.
Path: TypeAlias = tuple[Any, ...]


class LostChange(ValueError):
    """A function changes something in place that cannot be taken across its trace."""

    def __init__(self, change: str, fix: str = "") -> None:
        lost = f"recompose: fn {change}, and the change would be lost: {fix}."
        super().__init__(lost if fix else change)


class Changes:
    """What one call of `fn` does to its arguments, short of those that are `is_leaf`."""

    def __init__(self, fn: Callable[..., Any], is_leaf: Callable[[Any], bool]) -> None:
        self.fn, self.is_leaf = fn, is_leaf
        # For each container that changed, its keys, with the old place of each item that has one.
        self.changed: dict[Path, dict[Any, Path | None]] = {}

    def record(self, *args: Any, **kwargs: Any) -> tuple[Any, list[Any]]:
        """Returns the result of `fn`, and the new items of the containers that it changed."""
        parts = self._parts(args, kwargs)
        before = {path: self._contents(x) for path, x in parts.items()}
        have_changed = tracing.watch(*args, *kwargs.values(), is_leaf=self.is_leaf)
        result, new = self.fn(*args, **kwargs), []
        places, is_changed = {id(x): path for path, x in parts.items()}, have_changed()
        for path, x in parts.items():
            # An object may cache something in an attribute, and stay the same pytree.
            contents = (
                self._contents(x) if is_changed or isinstance(x, (dict, list)) else before[path]
            )
            if _identities(contents) != _identities(before[path]):
                self.changed[path] = {key: places.get(id(item)) for key, item in contents.items()}
                new += [item for item in contents.values() if id(item) not in places]
        if is_changed and not self.changed:
            raise LostChange("changes its arguments in place", "return the new state instead")
        return result, new

    def repeat(self, new: list[Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Changes the caller's own containers likewise."""
        parts, items = self._parts(args, kwargs) if self.changed else {}, iter(new)
        for path, places in self.changed.items():
            if not {path, *places.values()} - {None} <= parts.keys():
                raise LostChange("changes its arguments in place", "return the new state instead")
            contents = {key: next(items) if at is None else parts[at] for key, at in places.items()}
            if isinstance(x := parts[path], list):
                x[:] = contents.values()
            else:
                own = x if isinstance(x, dict) else vars(x)
                for key in own.keys() - contents.keys():
                    del own[key]
                own.update(contents)

    def _parts(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Path, Any]:
        pending: list[Any] = [((key,), x, ()) for key, x in (*enumerate(args), *kwargs.items())]
        parts = {}
        while pending:
            path, x, owners = pending.pop()
            if id(x) not in owners:
                parts[path] = x
                inside = self._contents(x).items()
                pending += [((*path, key), item, (*owners, id(x))) for key, item in inside]
        return parts

    def _contents(self, x: Any) -> dict[Any, Any]:
        if isinstance(x, (dict, list, tuple)):
            return dict(x if isinstance(x, dict) else enumerate(x))
        is_node = not (tracing.is_array(x) or self.is_leaf(x) or jax.tree_util.all_leaves([x]))
        return dict(getattr(x, "__dict__", {})) if is_node else {}


def _identities(contents: dict[Any, Any]) -> list[tuple[Any, int]]:
    return [(key, id(item)) for key, item in contents.items()]
