"""Renders a kernel as WGSL. Binding 0 is the uniform block with its words, and the slots follow."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Iterator, Sequence
from importlib import resources

from tallow.targets.gpu.codegen.program import BufferSlot, Instruction, KernelCode, Ref
from tallow.targets.gpu.codegen.types import BIT, F32, I32, I64, U32, Type

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "lt": "<", "le": "<=", "eq": "=="}
_INFIX |= {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_BUILT_IN = ("abs", "floor", "ceil", "round", "sqrt", "exp", "min", "max", "fma")
_EXPRESSIONS = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in _INFIX.items()},
    **{op: f"{op}({{all}})" for op in _BUILT_IN},
    "neg": "-{0}",
    "not": "~{0}",
    "select": "select({2}, {1}, {0})",
    "convert": "{type}({0})",
    "bitcast": "bitcast<{type}>({0})",
    "pair": "{type}({all})",
    "vec4": "{type}({all})",
    "high": "{0}.y",
    "lane": "{0}[{detail}]",
    "get": "{0}",
    "half": "unpack2x16float({0}).x",
    "subgroup": "subgroup",
    "subgroups": "subgroups",
    "subgroup lane": "subgroup_lane",
    "subgroup sum": "subgroupAdd({0})",
    "thread": "thread",
    "group": "group",
    "word": "words.w{detail}",
    "read": "shared{detail}[{0}]",
    "claim": "atomicExchange(&buffer{detail}[0], 1u) == 0u",
    "call": "function{detail}({all})",
}
# Where the type of the first operand calls for another form.
_BY_TYPE = {
    ("not", BIT): "!{0}",
    ("xor", BIT): "{0} != {1}",
    ("neg", U32): "0u - {0}",
    **{(op, I64): f"l_{op}({{all}})" for op in ("add", "sub", "mul", "neg")},
    ("min", I64): "select({0}, {1}, l_less({1}, {0}))",
    ("max", I64): "select({0}, {1}, l_less({0}, {1}))",
    ("lt", I64): "l_less({0}, {1})",
    ("le", I64): "!l_less({1}, {0})",
    ("eq", I64): "all({0} == {1})",
}
_CONVERSIONS = {
    (I64, F32): "l_to_f32({0})",
    (I64, I32): "bitcast<i32>({0}.x)",
    (I64, U32): "{0}.x",
    (F32, I64): "l_from_f32({0})",
    (I32, I64): "l_from_i32({0})",
    (U32, I64): "vec2({0}, 0u)",
}
_STATEMENTS = {
    "set": "{0} = {1};",
    "write": "shared{detail}[{0}] = {1};",
    "call": "function{detail}({all});",
    "if": "if {0} {{",
    "loop": "loop {{",
    "break unless": "if !{0} {{ break; }}",
    "end": "}}",
    "barrier": "workgroupBarrier();",
    "exit": "return;",
}
# No constant expression may be infinite, or overflow. One that has passed through a function is none.
_FROM_BITS = "fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }"
# Workgroups are numbered over two dimensions, since one holds only 65,535.
_MAIN = """@compute @workgroup_size({})
fn main(
  @builtin(workgroup_id) place: vec3<u32>,
  @builtin(num_workgroups) grid: vec3<u32>,
  @builtin(local_invocation_index) thread: u32,{}
) {{
let group = words.w0 + place.y * grid.x + place.x;
if group >= words.w1 {{ return; }}"""
_SUBGROUP_BUILT_INS = """
  @builtin(subgroup_id) subgroup: u32,
  @builtin(num_subgroups) subgroups: u32,
  @builtin(subgroup_invocation_id) subgroup_lane: u32,"""


@functools.cache
def _int64_functions() -> str:
    return resources.files(__package__).joinpath("int64.wgsl").read_text("utf-8")


def _type(type_: Type) -> str:
    if type_.name == "i64":
        return "vec2<u32>" if type_.lanes == 1 else "array<vec2<u32>, 4>"
    return type_.name if type_.lanes == 1 else f"vec4<{type_.name}>"


def _name(ref: Ref) -> str:
    type_, bits = ref.type, ref.number
    if not ref.is_literal:
        return f"v{bits}"
    if type_.lanes > 1:
        return f"{_type(type_)}({_name(ref._replace(type=type_.element))})"
    if type_ == F32:
        (number,) = struct.unpack("f", struct.pack("I", bits))
        return f"({number!r}f)" if math.isfinite(number) else f"from_bits({bits:#x}u)"
    if type_ == I64:
        return f"vec2({bits & 0xFFFFFFFF}u, {bits >> 32}u)"
    if type_ == I32:
        return f"i32({bits - (bits >> 31 << 32)})"
    return f"{bits}u" if type_ == U32 else str(bool(bits)).lower()


def _access(program: KernelCode, step: Instruction, names: Sequence[str]) -> str:
    """The expression for a load, or the statement for a store."""
    slot, buffer = program.slots[step.detail], f"buffer{step.detail}"
    if slot.claimed:
        return f"atomicStore(&{buffer}[{names[0]}], {names[1]});"
    type_ = (step.result or step.operands[1]).type
    if type_ == slot.type:
        places = [f"{buffer}[{names[0]}{' >> 2u' * (type_.lanes > 1)}]"]
    else:
        places = [f"{buffer}[{names[0]} + {lane}u]" for lane in range(4)]
    if step.result:
        loaded = [f"{_type(slot.type)}({place})" for place in places] if slot.halves else places
        return loaded[0] if type_ == slot.type else f"{_type(type_)}({', '.join(loaded)})"
    values = [names[1]] if type_ == slot.type else [f"{names[1]}[{lane}]" for lane in range(4)]
    values = [f"{_element(slot)}({value})" for value in values] if slot.halves else values
    return " ".join(f"{place} = {value};" for place, value in zip(places, values, strict=True))


def _element(slot: BufferSlot) -> str:
    return (
        "atomic<u32>" if slot.claimed else _type(Type("f16", slot.type.lanes) if slot.halves else slot.type)
    )


def _lines(program: KernelCode, body: Sequence[Instruction]) -> Iterator[str]:
    for step in body:
        op, result, operands, detail = step
        names = list(map(_name, operands))
        if result and op == "variable":
            yield f"var {_name(result)} = {names[0]};"
            continue
        if result and operands and all(operand.is_literal for operand in operands):
            yield f"var given{result.number} = {names[-1]};"  # So that this is no constant expression.
            names[-1] = f"given{result.number}"
        if op in ("load", "store"):
            text = _access(program, step, names)
        elif result:
            first = operands[0].type if operands else U32
            special = _CONVERSIONS.get((first, result.type)) if op == "convert" else _BY_TYPE.get((op, first))
            pattern = special or _EXPRESSIONS[op]
            text = pattern.format(*names, all=", ".join(names), detail=detail, type=_type(result.type))
        else:
            text = _STATEMENTS[op].format(*names, all=", ".join(names), detail=detail)
        yield f"let {_name(result)} = {text};" if result else text


def render(program: KernelCode) -> str:
    fields = ", ".join(f"w{index}: u32" for index in range(program.words))
    lines = [f"struct Words {{ {fields} }}", "@group(0) @binding(0) var<uniform> words: Words;", _FROM_BITS]
    if any(slot.halves for slot in program.slots):
        lines.insert(0, "enable f16;")
    for number, slot in enumerate(program.slots):
        storage = f"var<storage, {'read_write' if slot.written else 'read'}>"
        lines.append(f"@group(0) @binding({number + 1}) {storage} buffer{number}: array<{_element(slot)}>;")
    for number, (type_, count) in enumerate(program.shared):
        lines.append(f"var<workgroup> shared{number}: array<{_type(type_)}, {count}>;")
    for number, (name, parameters, body, result) in enumerate(program.functions):
        declared = ", ".join(f"{_name(parameter)}: {_type(parameter.type)}" for parameter in parameters)
        lines.append(
            f"fn function{number}({declared}){f' -> {_type(result.type)}' if result else ''} {{ // {name}"
        )
        lines += [*_lines(program, body), f"return {_name(result)}; }}" if result else "}"]
    built_ins = _SUBGROUP_BUILT_INS * any(step.op.startswith("subgroup") for step in program.body)
    text = "\n".join(
        [*lines, _MAIN.format(program.threads, built_ins), *_lines(program, program.body), "}\n"]
    )
    return text + _int64_functions() if "vec2" in text or " l_" in text else text
