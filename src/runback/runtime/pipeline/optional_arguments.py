"""Leaves optional arguments out of a Python call, for an approver who has deleted them."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from inspect import Parameter, Signature
from typing import Any


def optional_among(signature: Signature, names: Iterable[str]) -> list[str]:
    """Returns the names whose parameter has a default.

    Nothing says whether a function can do without an item of its `**kwargs`, so those are required.
    """
    parameters = signature.parameters
    return [
        name
        for name in names
        if name in parameters and parameters[name].default is not Parameter.empty
    ]


def without(
    signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any], names: Collection[str]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the arguments without these. A positional one keeps its place, with its default."""
    positional = list(args)
    for index, parameter in enumerate(signature.parameters.values()):
        if index >= len(args) or parameter.kind is Parameter.VAR_POSITIONAL:
            break
        if parameter.name in names:
            positional[index] = parameter.default
    return tuple(positional), {name: value for name, value in kwargs.items() if name not in names}
