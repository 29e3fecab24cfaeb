"""Generates the struct `Work` of a stage: its left operand, its reductions, and the loops that write its outputs."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jax_cutlass.backends import headers
from jax_cutlass.chains import steps
from jax_cutlass.chains.kernels.elements import Body
from jax_cutlass.chains.kernels.indices import Index, raveled
from jax_cutlass.chains.stages import Chain, Member, Outputs, Ownership, ProductStage
from jax_cutlass.chains.updates import Update
from jax_cutlass.chains.weights import ThinProduct
from jax_cutlass.epilogue.operations import VALUE_TYPES
from jax_cutlass.ir.program import Step, Value
from jax_cutlass.plan import ceil_div

_VECTOR = 8
_PREFETCHED_BYTES = 64 * 1024  # An operand of the chain up to this size, such as a norm's scales, is fetched early.


class Grid(NamedTuple):
    blocks: int
    threads: int  # These are the threads that run generated code.
    columns: int = 0


class _Reduction(NamedTuple):
    name: str
    parts: int
    ownership: Ownership | None  # Without one, every block has all the results.


class Work:
    """The generated code of one stage. `reads`, `writes` and `constants` are the arguments that it needs, in order."""

    def __init__(self, chain: Chain, number: int, grid: Grid) -> None:
        stage = chain.stages[number]
        assert isinstance(stage, ProductStage)
        self._chain, self._number, self._grid = chain, number, grid
        self._products = {member.product.step.outputs[0]: member.product for member in stage.members}
        self.reads, self.writes, self.constants = dict[Value, str](), list[Value](), dict[Value, str]()
        self._reductions, self._totals, self.totals_bytes = dict[Value, _Reduction](), list[str](), 8
        self._of_inputs, self._of_sums = list[str](), list[str]()  # These are the passes that take reductions.
        methods = self._operand(stage.members[0].product) if stage.members else []
        if stage.members:
            cases = [line for index, member in enumerate(stage.members) for line in self._case(index, member)]
            methods += _method("void finish(Totals& totals, int member, unsigned tile, const char* sums)", cases)
        methods += _method("void store_aside(const Totals& totals)", list(self._written(stage.aside, is_local=False)))
        methods += _method("void reduce_inputs(Totals& totals)", self._of_inputs)
        methods += _method("void prefetch_arrays()", list(self._prefetches()))
        members = [f"{kind} {name};" for kind, name in self.parameters]
        totals = f"struct Totals {{ {' '.join(self._totals)} }};"
        self.lines = ["struct Work {", *_indented([totals, *members, *methods]), "};", ""]

    @property
    def parameters(self) -> list[tuple[str, str]]:
        """The type and the name of each argument."""
        return [
            *(("const char*", name) for name in self.reads.values()),
            *(("char*", f"out{index}") for index in range(len(self.writes))),
            *(("uint32_t", name) for name in self.constants.values()),
        ]

    # These three methods are those of `Sources`.

    def maker(self, value: Value) -> Step:
        return self._chain.makers[value]

    def is_rounded(self, value: Value) -> bool:
        return value in self._chain.rounded

    def given(self, body: Body, value: Value, index: Index) -> str | None:
        kind = VALUE_TYPES[value.aval.dtype.name]
        if value.constant is not None and not value.aval.ndim:
            name = self.constants.setdefault(value, f"constant{len(self.constants)}")
            return f"bit_cast<float>({name})" if kind == "float" else f"{kind}({name})"
        if self._chain.loads(value, self._number):
            unit = math.gcd(self._chain.places[value].start, value.aval.size)
            return body.load(self.reads.setdefault(value, f"in{len(self.reads)}"), value.aval.dtype.name, index, unit)
        if value in self._products:
            return body.rounded(value, self._sum(body, self._products[value], index))
        return self._total(body, value, index) if self.maker(value).name in steps.REDUCTIONS else None

    def _sum(self, body: Body, product: ThinProduct, index: Index) -> str:
        """Returns an element of the product, times the scales that all its terms share."""
        at = dict(zip(product.step.params["spec"].out, index.unraveled(product.step.outputs[0].aval.shape, body.named)))
        row, column = (raveled([at[x] for x in own], product.extents(own)) for own in (product.rows, product.columns))
        inside = row * self._grid.columns + column.divided(self._grid.columns, body.named)[1]
        scales = (body.element(x, column if x.aval.size > 1 else Index()) for x in product.weight.multipliers)
        return " * ".join([body.load("sums", "float32", inside, self._grid.columns), *scales])

    def _total(self, body: Body, value: Value, index: Index) -> str:
        step = self.maker(value)
        name, parts, ownership = self._reductions.get(value) or self._reductions.setdefault(value, self._reduced(step))
        if ownership:
            row, column = index.divided(ownership.width, body.named)
            index = row * ownership.share + column.divided(ownership.share, body.named)[1]
        state = f"merged<{steps.REDUCTIONS[step.name]}, {parts}>(totals.{name}, {index})"
        return f"{state}.index" if step.name.startswith("arg") else body.rounded(value, state)

    def _reduced(self, step: Step) -> _Reduction:
        """Adds the pass that takes a reduction, after those of the reductions that it needs."""
        (source,), (result,), terms = step.inputs, step.outputs, steps.terms_of(step)
        ownership = self._ownership(result) if self._chain.homes.get(result) == self._number else None
        count = result.aval.size // ownership.width * ownership.share if ownership else result.aval.size
        vector = math.gcd(terms, _VECTOR, 1 << max(terms // 32, 1).bit_length() - 1)
        parts = max(1, min(self._grid.threads // 32 // count, terms // vector // 32))
        body, kind, place = Body(self, vector), steps.REDUCTIONS[step.name], Index.of("result", count)
        if ownership:  # A tile that has fewer results, or none, computes others in their place.
            place = self._owned(body, ownership, place, 1)[0]
        kept = iter(place.unraveled(result.aval.shape, body.named))
        at = {axis: next(kept) for axis in range(source.aval.ndim) if axis not in step.params["axes"]}
        axes, state = sorted(step.params["axes"]), ""
        for term in (Index.of("vector", terms // vector) * vector + item for item in range(vector)):
            at.update(zip(axes, term.unraveled([source.aval.shape[axis] for axis in axes], body.named)))
            own = body.at(source, [at[axis] for axis in sorted(at)])
            own = f"Placed{{{own}, int32_t({term})}}" if step.name.startswith("arg") else own
            state = body.let("auto", f"{kind}::merge({state}, {own})") if state else own
        name = f"total{len(self._totals)}"
        self._totals.append(f"{kind}::State {name}[{count * parts}];")
        self.totals_bytes += count * parts * (8 if step.name.startswith("arg") else 4)
        call = f"reduce<{self._grid.threads}, {kind}, {count}, {terms // vector}, {parts}>(totals.{name}, "
        lines = _called(call, "unsigned result, unsigned vector", [*body.lines, f"return {state};"])
        (self._of_sums if ownership else self._of_inputs).extend(lines)
        return _Reduction(name, parts, ownership)

    def _ownership(self, value: Value) -> Ownership | None:
        return self._chain.ownerships[value][self._grid.columns] if value in self._chain.ownerships else None

    def _owned(self, body: Body, ownership: Ownership, own: Index, vector: int) -> tuple[Index, str]:
        """Returns the flat index of one of the tile's vectors, and whether it exists. If not, it is another's."""
        width, share = ownership.width // vector, ownership.share // vector
        row, inside = own.divided(share, body.named)
        column = body.named(f"(tile - {ownership.first}) * {share} + {inside}")
        exists = body.let("bool", f"{column} < {width}")
        return row * ownership.width + Index.of(body.named(f"{exists} ? {column} : 0"), width) * vector, exists

    def _operand(self, product: ThinProduct) -> list[str]:
        (rows, _, terms), body, items = product.shape, Body(self, _VECTOR), []
        at = dict(zip(product.rows, Index.of("row", rows).unraveled(product.extents(product.rows), body.named)))
        for term in (Index.of("vector", terms // _VECTOR) * _VECTOR + item for item in range(_VECTOR)):
            at.update(zip(product.terms, term.unraveled(product.extents(product.terms), body.named)))
            items.append(body.at(product.left, [at.get(label, Index()) for label in product.left_labels]))
        element = headers.ELEMENTS[product.left.aval.dtype.name]
        words = ", ".join(f"{element}::pack({low}, {high})" for low, high in zip(items[::2], items[1::2]))
        signature = "Vector<uint32_t, 4> operand(const Totals& totals, unsigned row, unsigned vector)"
        return _method(signature, [*body.lines, f"return {{{{{words}}}}};"])

    def _case(self, index: int, member: Member) -> list[str]:
        self._of_sums = []
        stores = list(self._written(member.outputs, is_local=True))
        return [f"if (member == {index}) {{", *_indented([*self._of_sums, *stores]), "}"]

    def _written(self, outputs: Outputs, is_local: bool) -> Iterator[str]:
        for value in outputs.stores:
            yield from self._storing(value, None, is_local)
        for update in outputs.updates:
            yield from self._storing(update.source, update, is_local)

    def _storing(self, source: Value, update: Update | None, is_local: bool) -> list[str]:
        """Returns the loop that writes each element of the source, to its own place or else as the update says."""
        ownership, (blocks, threads, _) = self._ownership(source) if is_local else None, self._grid
        count = source.aval.size // ownership.width * ownership.share if ownership else source.aval.size
        target = update.step.outputs[0] if update else source
        wanted = 1 << (ceil_div(count, threads if ownership else blocks * threads) - 1).bit_length()
        units = [
            *(ownership[:2] if ownership else [count]),
            self._chain.places[target].start,
            update.run if update else 0,
        ]
        vector = math.gcd(_VECTOR, 16 // source.aval.dtype.itemsize, wanted, *units)
        body, own = Body(self, vector), Index.of("own", count // vector)
        first, exists = self._owned(body, ownership, own, vector) if ownership else (own * vector, "true")
        place, tests = _address(update, body, first) if update else (str(first), [])
        items = ", ".join(body.element(source, first + item) for item in range(vector))
        store = f"store<{headers.ELEMENTS[source.aval.dtype.name]}>(out{len(self.writes)}, {place}, {items});"
        self.writes.append(target)
        call = f"share<{threads}, {1 if ownership else blocks}, {count // vector}>("
        return _called(call, "unsigned own", [*body.lines, f"if ({' && '.join([exists, *tests])}) {store}"])

    def _prefetches(self) -> Iterator[str]:
        for value, name in self.reads.items():
            size = value.aval.size * value.aval.dtype.itemsize
            if value not in self._chain.homes and size <= _PREFETCHED_BYTES:
                yield f"prefetch<{self._grid.threads}>({name}, {size});"


def constant_bytes(value: Value) -> bytes:
    """Returns a scalar constant as the kernel takes it."""
    number = np.asarray(value.constant, value.aval.dtype)
    return number.astype("<f4" if VALUE_TYPES[value.aval.dtype.name] == "float" else "<i8").tobytes()[:4]


def _address(update: Update, body: Body, index: Index) -> tuple[str, list[str]]:
    """Returns where an element of an update goes in its target, and the conditions on which it is written."""
    at, terms, tests = index.unraveled(update.source.aval.shape, body.named), [], []
    axes = zip(update.windows, update.starts, update.strides, update.target.aval.shape, update.extents)
    for window, start, stride, extent, size in axes:
        if window is not None and str(at[window]) != "0":
            terms.append(f"int64_t({at[window]}) * {stride}")
        if start and (size < extent or not update.clips):
            chosen = [] if start.entry is None else [*(at[axis] for axis in update.index_axes), Index((), start.entry)]
            first = body.let("int64_t", body.at(start.value, chosen))
            if update.clips:
                first = body.let("int64_t", f"{first} < 0 ? 0 : {first} > {extent - size} ? {extent - size} : {first}")
            else:
                tests.append(f"uint64_t({first}) <= {extent - size}")
            terms.append(f"{first} * {stride}")
    return " + ".join(terms) or "0", tests


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _method(signature: str, lines: Sequence[str]) -> list[str]:
    return [f"JC_INLINE {signature} const {{", *_indented(["using namespace jc::math;", *lines]), "}"]


def _called(start: str, parameters: str, lines: Sequence[str]) -> list[str]:
    """Returns a call whose last argument is a function with these lines."""
    return [f"{start}[&]({parameters}) {{", *_indented(lines), "});"]
