"""Translating a kernel's PTX to C. An instruction or a modifier that is not known here raises."""

import itertools
import re

# Instructions whose result, of their own type, is an expression of their operands. `{f}` ends the name of a C
# function for that type, and `{bits}` is its width.
FORMULAS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "rem": "{0} % {1}",
    "mad": "{0} * {1} + {2}",
    "neg": "-{0}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "not.pred": "!{0}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "abs.float": "fabs{f}({0})",
    "min.float": "fmin{f}({0}, {1})",
    "max.float": "fmax{f}({0}, {1})",
    "fma.float": "fma{f}({0}, {1}, {2})",
    "sqrt.float": "sqrt{f}({0})",
    "rcp.float": "1 / {0}",
    "copysign.float": "copysign{f}({1}, {0})",
    "prmt": "permuted({0}, {1}, {2})",
    "bfe": "(typeof({0}))((u64){0} << ({bits} - {1} - {2})) >> ({bits} - {2})",
}
COMPARISONS = {
    "eq": "{0} == {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
}
COMPARISONS |= {"ne": "{0} < {1} || {0} > {1}", "nan": "{0} != {0} || {1} != {1}"}
COMPARISONS |= {f"{key}u": f"{text} || {COMPARISONS['nan']}" for key, text in COMPARISONS.items()}
COMPARISONS["num"] = f"!({COMPARISONS['nan']})"
SPECIAL = {
    "%tid.x": "tid",
    "%ctaid.x": "ctaid",
    "%nctaid.x": "nctaid",
    "%laneid": "tid % 32",
    "global_smem": "0",
}


def parameter_bytes(ptx):
    signature = ptx.partition(".entry")[2].partition(")")[0]
    return [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", signature)]


def to_c(ptx):
    body = re.sub(r"//.*", "", ptx).partition(".entry")[2].partition("{")[2]
    body = re.split(r"\.file|\.section", body)[0]
    body = re.sub(r"\.(loc|pragma)\s.*|\.reg\b[^;]*;", "", body)
    translator = Translator()
    lines = "\n".join(map(translator.statement, body.split(";")))
    return f"""
        #define REGISTERS {len(translator.registers)}
        #include "machine.h"
        enum outcome advance(struct thread *self, const u64 *arguments, u32 tid, u32 ctaid, u32 nctaid) {{
            u64 *r = self->registers, address, scratch;
            if (self->resume_at) goto *self->resume_at;
            {lines}
            return FINISHED;
        }}
    """


def width(kind):
    return 1 if kind == "pred" else int(kind[1:])


def listed(operand):
    return [name.strip() for name in operand.strip("{}").split(",")]


class Translator:
    """Each `on_…` method takes an instruction's modifiers, the last being its type, and its operands."""

    def __init__(self):
        self.registers, self._barriers = {}, itertools.count()

    def statement(self, text):
        # Braces only limit the scope of registers, each of which is written before it is read.
        opening, guard, opcode, rest = re.fullmatch(
            r"((?:[\s{}]|\$\w+:)*)(?:@(\S+)\s+)?(\S*)\s*(.*)", text, re.DOTALL
        ).groups()
        labels = "".join(f"{label}:; " for label in re.findall(r"\$(\w+):", opening))
        if not opcode:
            return labels
        name, *modifiers = opcode.split(".")
        operands = [x.strip() for x in re.findall(r"\{.*?\}|\[.*?\]|[^,\s][^,]*", rest, re.DOTALL)]
        try:
            method = getattr(self, f"on_{name}", None)
            code = method(modifiers, *operands) if method else self.formula(name, modifiers, *operands)
        except (KeyError, ValueError, TypeError, AssertionError) as error:
            raise NotImplementedError(f"the mock GPU cannot run {opcode} {rest}") from error
        return f"{labels}if ({self.bits(guard or '1')}) {{ {code}; }}"

    def bits(self, operand):
        if operand in SPECIAL:
            return f"({SPECIAL[operand]})"
        if operand.startswith("!"):
            return f"!{self.bits(operand[1:])}"
        if re.match(r"-?\d", operand):  # A float is written as its bits, after 0f or 0d.
            return f"({re.sub('^0[fd]', '0x', operand).removesuffix('U')}ULL)"
        return f"r[{self.registers.setdefault(operand, len(self.registers))}]"

    def read(self, kind, operand):
        return f"(({kind}){self.bits(operand)})" if kind[0] != "f" else f"AS({kind}, {self.bits(operand)})"

    def write(self, kind, target, expression):
        value = f"({kind})({expression})"
        return f"{self.bits(target)} = {f'BITS({value})' if kind[0] == 'f' else value}"

    def formula(self, name, modifiers, target, *sources):
        *options, kind = modifiers
        values = [self.read(kind, source) for source in sources]
        if options == ["wide"]:  # The product has twice the bits, and so has what is added to it.
            kind = f"{kind[0]}{2 * width(kind)}"
            values = [f"({kind}){values[0]}", values[1], *(self.read(kind, x) for x in sources[2:])]
        elif (name, *modifiers) == ("rcp", "approx", "ftz", "f64"):  # Only the upper half is computed.
            return self.write("u64", target, f"BITS(1 / {values[0]}) >> 32 << 32")
        elif "approx" in options:
            assert name in ("sqrt", "rcp") and kind == "f32" and options in (["approx"], ["approx", "ftz"])
            flush = "flushed" if "ftz" in options else ""
            return self.write(kind, target, f"{flush}(approximate_{name}({flush}({values[0]})))")
        else:
            assert set(options) <= ({"rn", "lo", "ftz"} if name == "abs" else {"rn", "lo"})
        special = f"{name}.{'float' if kind[0] == 'f' else kind}"
        template = FORMULAS[special if special in FORMULAS else name]
        return self.write(kind, target, template.format(*values, f="f" * (kind == "f32"), bits=width(kind)))

    def on_shl(self, modifiers, target, source, distance):
        (kind,), by = modifiers, self.read("u32", distance)
        return self.write(kind, target, f"{by} < {width(kind)} ? {self.bits(source)} << {by} : 0")

    def on_shr(self, modifiers, target, source, distance):
        (kind,), by = modifiers, self.read("u32", distance)
        value = self.read(kind, source)
        return self.write(kind, target, f"{by} < {width(kind)} ? {value} >> {by} : -({value} < 0)")

    def on_setp(self, modifiers, target, *sources):
        comparison, kind = modifiers
        return self.write(
            "pred", target, COMPARISONS[comparison].format(*(self.read(kind, x) for x in sources))
        )

    def on_selp(self, modifiers, target, chosen, other, condition):
        return f"{self.bits(target)} = {self.bits(condition)} ? {self.bits(chosen)} : {self.bits(other)}"

    def on_mov(self, modifiers, target, source):
        """Either side may be a list of narrower registers, lowest first."""
        (kind,), targets, sources = modifiers, listed(target), listed(source)
        if kind == "pred":
            return self.write(kind, target, self.bits(source))
        each = width(kind) // len(sources)
        joined = " | ".join(f"(u64){self.read(f'u{each}', x)} << {i * each}" for i, x in enumerate(sources))
        each = width(kind) // len(targets)
        parts = (self.write(f"u{each}", x, f"scratch >> {i * each}") for i, x in enumerate(targets))
        return "; ".join([f"scratch = {joined}", *parts])

    def on_cvt(self, modifiers, target, *sources):
        *rounding, new, old = modifiers
        values = [self.read(old, source) for source in sources]
        if new == "f16x2":
            assert rounding == ["rn"]
            return self.write("u32", target, "BITS((f16){}) << 16 | BITS((f16){})".format(*values))
        if old[0] == "f" and new[0] != "f":
            assert rounding == ["rzi"]
            low = -(2 ** (width(new) - 1)) * (new[0] == "s")
            return self.write(
                new, target, f"saturated({values[0]}, {low}.0L, {low + 2 ** width(new) - 1}.0L)"
            )
        if new == old == "f64":
            return self.write(new, target, {"rzi": "trunc", "rmi": "floor"}[rounding[0]] + f"({values[0]})")
        assert rounding in ([], ["rn"])
        return self.write(new, target, *values)

    def _locate(self, modifiers, place, count):
        """Sets `address`. Returns it as an array of integers."""
        kind, terms = modifiers[-1], [self.bits(term.strip()) for term in place.strip("[]").split("+")]
        address = " + ".join(terms)
        if any(modifier.startswith("shared") for modifier in modifiers):
            address = f"(u64)shared_memory + (u32)({address})"
        code = f"address = {address}; CHECK_ALIGNMENT(address, {count * width(kind) // 8})"
        return code, f"(({'s' if kind[0] == 's' else 'u'}{width(kind)} *)address)"

    def on_ld(self, modifiers, target, place):
        if any(modifier.startswith("param") for modifier in modifiers):
            number = int(place.strip("[] ").rpartition("_")[2])
            return self.write(modifiers[-1].replace("f", "u"), target, f"arguments[{number}]")
        code, array = self._locate(modifiers, place, len(listed(target)))
        return "; ".join([code, *(f"{self.bits(x)} = {array}[{i}]" for i, x in enumerate(listed(target)))])

    def on_st(self, modifiers, place, source):
        code, array = self._locate(modifiers, place, len(listed(source)))
        return "; ".join([code, *(f"{array}[{i}] = {self.bits(x)}" for i, x in enumerate(listed(source)))])

    def on_atom(self, modifiers, target, place, amount):
        assert "add" in modifiers and modifiers[-1][0] != "f"
        code, array = self._locate(modifiers, place, 1)
        return f"{code}; scratch = *{array}; *{array} += {self.bits(amount)}; {self.bits(target)} = scratch"

    def on_shfl(self, modifiers, target, source, lanes, clamp, members):
        assert "bfly" in modifiers
        offer, take = (
            f"shuffled[tid] = {self.bits(source)}",
            f"{self.bits(target)} = shuffled[tid ^ {self.bits(lanes)}]",
        )
        return "; ".join([offer, self.on_bar(), take, self.on_bar()])

    def on_redux(self, modifiers, target, source, members):
        """All threads of the warp are taken to be members."""
        _, operation, kind = modifiers
        combined = FORMULAS[operation].format(f"({kind})scratch", f"({kind})shuffled[tid ^ lane]")
        offer = f"shuffled[tid] = {self.bits(source)}"
        take = f"scratch = shuffled[tid]; for (int lane = 1; lane < 32; lane++) scratch = {combined}"
        return "; ".join([offer, self.on_bar(), take, self.write(kind, target, "scratch"), self.on_bar()])

    def on_bar(self, *_):
        return f"WAIT_AT(barrier{next(self._barriers)})"

    on_barrier = on_bar

    def on_fence(self, *_):
        """Blocks run one after another, so every write is already visible."""
        return ""

    on_membar = on_fence

    def on_bra(self, modifiers, label):
        return f"goto {label.removeprefix('$')}"

    def on_ret(self, modifiers):
        return "return FINISHED"
