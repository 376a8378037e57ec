"""Immutable records of arrays that JAX can carry through a compiled function."""

import dataclasses
from functools import cache
from typing import Any, ClassVar, Self


class Record:
    """Base of frozen dataclasses that are JAX PyTrees once JAX is in use."""

    static_fields: ClassVar[tuple[str, ...]] = ()

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. The constructor's input checks do not run again."""
        if not changes.keys() <= self.__dict__.keys():
            unknown = ", ".join(changes.keys() - self.__dict__.keys())
            raise TypeError(f"{type(self).__name__} has no field {unknown}")
        return self.from_fields(self.__dict__ | changes)

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        record = object.__new__(cls)
        record.__dict__.update(fields)
        return record

    def array_fields(self) -> dict[str, Any]:
        return {name: part for name, part in vars(self).items() if name not in self.static_fields}


@cache
def register_with_jax() -> None:
    """Register the records as PyTrees. Doing so on import would import JAX for everyone."""
    for record_type in Record.__subclasses__():
        _register(record_type)


def _register(record_type: Any) -> None:
    from jax import tree_util

    static = record_type.static_fields
    dynamic = [field.name for field in dataclasses.fields(record_type) if field.name not in static]

    def flatten(record: Any) -> tuple[list[Any], tuple[Any, ...]]:
        fields = vars(record)
        return [fields[name] for name in dynamic], tuple(fields[name] for name in static)

    def flatten_with_keys(record: Any) -> tuple[list[Any], tuple[Any, ...]]:
        children, constants = flatten(record)
        return list(zip(map(tree_util.GetAttrKey, dynamic), children, strict=True)), constants

    def unflatten(constants: Any, children: Any) -> Any:
        names = (*static, *dynamic)
        return record_type.from_fields(dict(zip(names, (*constants, *children), strict=True)))

    tree_util.register_pytree_with_keys(record_type, flatten_with_keys, unflatten, flatten)
