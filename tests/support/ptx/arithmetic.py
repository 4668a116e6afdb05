"""A warp's registers, and the instructions that touch nothing else."""

import functools
import operator

import jax.numpy as jnp
import numpy as np

LANE = np.arange(32)
TYPES = {
    **{f"{kind}{bits}": np.dtype(f"u{bits // 8}") for kind in "bu" for bits in (8, 16, 32, 64)},
    **{f"s{bits}": np.dtype(f"i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{"f16": np.dtype("f2"), "bf16": np.dtype(jnp.bfloat16), "f32": np.dtype("f4"), "pred": np.dtype(bool)},
    **{"e4m3": np.dtype(jnp.float8_e4m3fn), "e5m2": np.dtype(jnp.float8_e5m2)},
}
UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
ARITHMETIC = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    **{"and": operator.and_, "or": operator.or_, "not": operator.invert, "min": np.fmin, "max": np.fmax},
    **{
        "ex2": np.exp2,
        "lg2": np.log2,
        "tanh": np.tanh,
        "sqrt": np.sqrt,
        "rcp": np.reciprocal,
        "rem": np.fmod,
    },
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "copysign": lambda a, b: np.copysign(b, a),
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: (a.astype("f8") * b + c).astype("f4"),
}


def as_list(operand):
    return operand if isinstance(operand, list) else [operand]


class Arithmetic:
    """Each register is 32 integers, as wide as its last value. `on` is the lanes that execute."""

    def __init__(self, constants):
        self.registers = {name: np.full(32, value, np.uint64) for name, value in constants.items()}
        self.on, self.all_on = np.ones(32, bool), True
        self.awaited = {}
        """The registers that a wgmma may still be writing, and the number of its group."""

    def perform(self, name, options, operands):
        """Executes one instruction, and returns what the warp must then wait for, if anything."""
        if name in ARITHMETIC:
            return self.arithmetic(name, options, *operands)
        return getattr(self, f"do_{name}")(options, *operands)

    def switch_on(self, lanes):
        """Returns whether there are any."""
        if lanes is self.on and self.all_on:
            return True
        count = np.count_nonzero(lanes)
        self.on, self.all_on = lanes, count == 32
        return count > 0

    def get(self, name, kind):
        assert name not in self.awaited, "a wgmma's result is used before it is waited for"
        if name not in self.registers:  # A literal, or a register that nothing has written.
            undefined = name[0] == "%" or name[0].isalpha()
            number = (
                0xDEADBEEF
                if undefined
                else int(name[2:], 16)
                if name[:2].lower() == "0f"
                else int(name.rstrip("U"), 0)
            )
            self.registers[name] = np.full(32, number % 2**64, np.uint64)
        value, dtype = self.registers[name], TYPES[kind]
        if kind == "pred":
            return value.astype(bool)
        return (value if value.itemsize == dtype.itemsize else value.astype(UNSIGNED[dtype.itemsize])).view(
            dtype
        )

    def set(self, name, value):
        value = np.ascontiguousarray(value)
        if value.dtype.kind != "i":  # A narrow signed integer is extended when it is read as a wider one.
            value = value.view(UNSIGNED[value.itemsize])
        if not self.all_on:
            value = np.where(self.on, value.astype(np.uint64), self.get(name, "u64"))
        self.registers[name] = value

    def arithmetic(self, name, options, to, *operands):
        kind, function = options[-1], getattr(np, f"{name}imum") if "NaN" in options else ARITHMETIC[name]
        if kind.endswith("x2"):
            half = TYPES[kind[:-2]]
            pair = f"b{16 * half.itemsize}"
            halves = (self.get(x, pair).view(half) for x in operands)
            return self.set(to, function(*halves).astype(half).view(TYPES[pair]))
        values = [self.get(x, kind) for x in operands]
        if name in ("min", "max"):  # Blackwell's take three operands too.
            return self.set(to, functools.reduce(function, values))
        if "hi" in options:
            product = values[0].astype(object) * values[1].astype(object)
            return self.set(to, (product >> int(kind[1:])).astype(TYPES[kind]))
        if "wide" in options:
            kind = f"{kind[0]}{2 * int(kind[1:])}"
            values = [x.astype(TYPES[kind]) for x in values[:2]] + [self.get(x, kind) for x in operands[2:]]
        if "rm" in options:
            exact = values[0].astype("f8") * values[1] + values[2]
            nearest = exact.astype("f4")
            return self.set(
                to, np.where(nearest > exact, np.nextafter(nearest, np.float32(-np.inf)), nearest)
            )
        self.set(to, function(*values).astype(TYPES[kind]))

    def do_shl(self, options, to, a, count):
        self.set(
            to, self.get(a, options[-1]) << np.minimum(self.get(count, "u32"), 64).astype(TYPES[options[-1]])
        )

    def do_shr(self, options, to, a, count):
        self.set(
            to, self.get(a, options[-1]) >> np.minimum(self.get(count, "u32"), 64).astype(TYPES[options[-1]])
        )

    def do_bfe(self, options, to, a, first, count):
        value, first, count = (self.get(x, options[-1]) for x in (a, first, count))
        spare = 8 * value.itemsize - count
        self.set(to, value << (spare - first) >> spare)

    def do_prmt(self, options, to, a, b, selector):
        assert options == ["b32"]
        choices = np.stack([self.get(a, "b32"), self.get(b, "b32")], 1).view(np.uint8)
        nibbles = self.get(selector, "s32")[:, None] >> np.arange(0, 16, 4)
        chosen = np.take_along_axis(choices, nibbles & 7, 1)
        self.set(to, np.where(nibbles & 8, (chosen >> 7) * 255, chosen).view(np.uint32)[:, 0])

    def do_setp(self, options, to, a, b, other=None):
        a, b = (self.get(x, options[-1]) for x in (a, b))
        holds = (
            np.full(32, options[0] == "num")
            if options[0] in ("nan", "num")
            else getattr(operator, options[0][:2])(a, b)
        )
        if "f" in options[-1]:
            holds = np.where(np.isnan(a) | np.isnan(b), options[0].endswith(("u", "nan")), holds)
        if other is not None:
            holds = ARITHMETIC[options[1]](holds, self.get(other.lstrip("!"), "pred") ^ (other[0] == "!"))
        self.set(to, holds)

    def do_selp(self, options, to, a, b, condition):
        self.set(
            to, np.where(self.get(condition, "pred"), self.get(a, options[-1]), self.get(b, options[-1]))
        )

    def do_mov(self, options, to, a):
        """LLVM copies a wgmma's registers while it runs. ptxas makes the copies one register again."""
        if not self.awaited:
            return self.move(options, to, a)
        awaited, self.awaited = self.awaited, {}
        self.move(options, to, a)
        groups = [awaited[name] for name in as_list(a) if name in awaited]
        for name in as_list(to):
            awaited.pop(name, None)
        self.awaited = awaited | dict.fromkeys(as_list(to) if groups else (), max(groups, default=0))

    def move(self, options, to, a):
        if isinstance(to, list):
            parts = (
                self.get(a, options[-1]).view(f"u{TYPES[options[-1]].itemsize // len(to)}").reshape(32, -1)
            )
            for name, part in zip(to, parts.T, strict=True):
                self.set(name, part)
        elif isinstance(a, list):
            parts = [self.get(name, f"b{int(options[-1][1:]) // len(a)}") for name in a]
            self.set(to, np.stack(parts, 1).view(TYPES[options[-1]])[:, 0])
        else:
            self.set(to, self.get(a, options[-1]))

    do_cvta = move

    def do_cvt(self, options, to, *operands):
        result, source = (kind.removesuffix("x2") for kind in options[-2:])
        if options[-1].endswith("x2"):
            value = self.get(operands[0], f"b{16 * TYPES[source].itemsize}").view(TYPES[source])
        else:
            value = np.stack([self.get(x, source) for x in reversed(operands)], 1).ravel()
        if source[0] not in "su":
            value = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor}.get(options[0], np.asarray)(
                value.astype("f8")
            )
            if result[0] in "su":
                value = np.clip(
                    np.nan_to_num(value), np.iinfo(TYPES[result]).min, np.iinfo(TYPES[result]).max
                )
            elif "satfinite" in options:
                value = np.clip(value, *(sign * float(jnp.finfo(TYPES[result]).max) for sign in (-1, 1)))
            elif "sat" in options:
                value = np.clip(np.nan_to_num(value), 0, 1)
        value = value.astype(TYPES[result])
        self.set(to, value.view(f"u{value.nbytes // 32}") if len(value) > 32 else value)

    def do_trap(self, _):
        raise AssertionError("the kernel traps")

    def do_elect(self, _, to, members):
        self.set(to.split("|")[1], np.arange(32) == 0)

    def do_shfl(self, options, to, a, b, *_):
        b = self.get(b, "s32")
        source = {"idx": b, "bfly": LANE ^ b, "up": np.where(b <= LANE, LANE - b, LANE)}[options[1]]
        self.set(to, self.get(a, "b32")[source])

    def do_redux(self, options, to, a, members):
        values, members = self.get(a, options[-1]), self.get(members, "u32")
        reduce = {"add": np.sum, "max": np.max, "min": np.min}[options[1]]
        self.set(
            to, np.array([reduce(values[mask >> LANE & 1 == 1]) for mask in members]).astype(values.dtype)
        )
