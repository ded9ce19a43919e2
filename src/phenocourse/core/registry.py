"""Parts of a model chosen by name, so that settings and model files stay plain JSON."""

from typing import Any

from phenocourse.errors import InputError, suggestion

_REGISTRIES: dict[str, Registry[Any]] = {}


class Registry[Part]:
    def __init__(self, kind: str, built_in: dict[str, Part]) -> None:
        self._kind, self._built_in, self._parts = kind, set(built_in), dict(built_in)
        _REGISTRIES[kind] = self

    def add(self, name: str, part: Part) -> None:
        if name in self._built_in:
            raise InputError(f"{name!r} is a built-in {self._kind}. Choose another name.")
        self._parts[name] = part

    def __getitem__(self, name: str) -> Part:
        if name not in self._parts:
            raise InputError(
                f"There is no {self._kind} {name!r}. {suggestion(name, self._parts)} "
                f"For one of your own, call register_{self._kind} first."
            )
        return self._parts[name]


class Registered:
    """Sent to a worker, it registers there whatever the user has registered here."""

    def __reduce__(self) -> Any:
        parts = [
            (own, name, part)
            for own in _REGISTRIES.values()
            for name, part in own._parts.items()
            if name not in own._built_in
        ]
        return _register, ([(own._kind, name, part) for own, name, part in parts],)


def _register(parts: list[tuple[str, str, Any]]) -> Registered:
    for kind, name, part in parts:
        if kind in _REGISTRIES:
            _REGISTRIES[kind].add(name, part)
    return Registered()
