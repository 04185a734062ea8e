"""The one struct that a kernel takes: its layout, read from the source, and its bytes, from fields given by name."""

import functools
import re
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

from moe_mx.kernels.cuda.runtime import compiler
from moe_mx.kernels.operands import round_up

POINTER, MAP = "Q", "128s"
CODES = {"TensorMap": MAP, "i64": "q", "int": "i", "float": "f"}  # of the struct module


class Leaf(NamedTuple):
    """A pointer, a number or a tensor map in a struct."""

    path: str
    code: str
    offset: int


class Layout(NamedTuple):
    name: str
    members: dict[str, list[str]]  # of each field, if that is a struct itself
    leaves: list[Leaf]
    packer: struct.Struct

    def flatten(self, fields: Mapping[str, Any]) -> list[Any]:
        """One value for each leaf. An inner struct takes a plain tuple, an object with its members, or None."""
        if fields.keys() != self.members.keys():
            missing, unknown = sorted(self.members.keys() - fields.keys()), sorted(fields.keys() - self.members.keys())
            raise TypeError(f"{self.name} must be given each of its fields; missing: {missing}, unknown: {unknown}")
        values: list[Any] = []
        for name, members in self.members.items():
            value = fields[name]
            if not members:
                values.append(value)
            elif type(value) is not tuple:
                values += [None if value is None else getattr(value, member) for member in members]
            elif len(value) == len(members):
                values += value
            else:
                raise TypeError(f"{self.name}.{name} has {len(value)} values, and must have one for each of {members}")
        return values


def _declarations(name: str) -> list[tuple[str, str]]:
    """The name and the type of each field of a struct. Its fields come first, and end at a blank line."""
    text = b"".join(compiler.sources().values()).decode()
    (body,) = re.findall(rf"\nstruct {name} {{(.*?)(?:\n\n|}};)", text, re.DOTALL)
    fields = []
    for kind, names in re.findall(r"(?:const )?(\w+)(?:<\w+>)?([ *][^;]+);", re.sub("//.*", "", body)):
        fields += [(each.strip(" *"), "*" if "*" in each else kind) for each in names.split(",")]
    return fields


def _lay_out(name: str) -> tuple[list[Leaf], int, int]:
    """The leaves, the size and the alignment that C++ gives a type."""
    if code := POINTER if name == "*" else CODES.get(name):
        return [Leaf("", code, 0)], struct.calcsize(code), min(struct.calcsize(code), 64)
    leaves, end, widest = [], 0, 1
    for field, kind in _declarations(name):
        inner, size, alignment = _lay_out(kind)
        start = round_up(end, alignment)
        leaves += [Leaf(f"{field}.{path}".rstrip("."), code, start + offset) for path, code, offset in inner]
        end, widest = start + size, max(widest, alignment)
    return leaves, round_up(end, widest), widest


@functools.cache
def layout_of(file: str, function: str) -> Layout:
    (name,) = re.findall(rf"\nvoid {function}\(const __grid_constant__ (\w+)", compiler.sources()[file].decode())
    leaves, size, _ = _lay_out(name)
    members: dict[str, list[str]] = {}
    form = "="
    for path, code, offset in leaves:
        field, *inner = path.split(".")
        members.setdefault(field, []).extend(inner)
        form += f"{offset - struct.calcsize(form)}x{code}"
    return Layout(name, members, leaves, struct.Struct(f"{form}{size - struct.calcsize(form)}x"))
