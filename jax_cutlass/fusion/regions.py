"""Chooses how much of each stage is worth running in its kernel, and makes that a region.

XLA fuses elementwise work into whatever reads it, for free, so a kernel gains only by computing what would
be written to memory anyway. It goes on for as long as everything passes through values no larger than the
product: the last of those are its waist. Beyond that it computes only what a product, a call or the caller
needs. Whoever wants anything else, such as the intermediates of an activation for its derivative, computes
it again from the waist. Where that would give a value two definitions, as definitions.py decides, the kernel
stops at the waist.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from jax.extend import core

from jax_cutlass.epilogue import operations
from jax_cutlass.epilogue.extract import Epilogue
from jax_cutlass.fusion import definitions, scope, stages
from jax_cutlass.fusion.absorbing import upstream
from jax_cutlass.fusion.dots import with_products
from jax_cutlass.fusion.reductions import sums_for_router, sums_rows, sums_squares
from jax_cutlass.fusion.segments import choosing
from jax_cutlass.fusion.segments.trials import Trials
from jax_cutlass.fusion.siblings import held_siblings, shares
from jax_cutlass.fusion.sources import stored_dtype
from jax_cutlass.fusion.stages import Stage
from jax_cutlass.fusion.surroundings import Surroundings, item_bytes
from jax_cutlass.fusion.transients import is_transient
from jax_cutlass.fusion.twins import twin_products
from jax_cutlass.ir.program import Program, Step, Value, enclose, has_effects
from jax_cutlass.lowering.dispatch import may_have_kernel
from jax_cutlass.primitives.product import product_p, with_spec
from jax_cutlass.primitives.region import region_p
from jax_cutlass.variants.quantized.matching import trail

_MAX_EXTRA_RESULTS = 2  # A kernel writes at most this many results beyond the waist.


def with_provisional_regions(program: Program) -> Program:
    """Returns the program with regions that decide what its derivative saves. Lowering dissolves them."""
    return _with_regions(program, _Chooser)


def with_regions(program: Program, trials: Trials) -> Program:
    """Returns the program with the regions that are to be lowered. It can no longer be differentiated."""
    return _with_regions(program, lambda whole: _FinalChooser(whole, trials))


def _with_regions(program: Program, kind: Callable[[Program], "_Chooser"]) -> Program:
    """Returns the program with each product of a fused function, and the work worth fusing into it, in a region."""
    program = with_products(program, lambda step: scope.choice_of(step.origin))
    chooser = kind(program)
    products = {step for step in chooser.fused if step.primitive is product_p and may_have_kernel(step)}
    twins = twin_products(step for step in program.steps if step in chooser.fused)
    steps, staged = stages.divide(program, products - twins, chooser.elementwise)
    chooser.repeatable.update(x for step in steps if chooser.is_recomputed(step) for x in step.outputs)
    for stage in staged:
        steps += chooser.rewrite(stage)
    program = _trimmed(replace(program, steps=steps))
    _offer_buffers(program)
    return program


class _Chooser(Surroundings):
    """Chooses, stage by stage, which steps run in the kernel and which values it writes."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.repeatable: set[Value] = set()  # These follow from one kernel's results and small arrays alone.

    def rewrite(self, stage: Stage) -> list[Step]:
        """Returns the stage's region, followed by the steps that XLA runs after it."""
        epilogue = stage.epilogue(self.fusible.__contains__)
        return self._to_waist(stage, epilogue.products, *self._affordable(epilogue))

    def _to_waist(
        self, stage: Stage, products: Sequence[Value], steps: Sequence[Step], reductions: Sequence[Step]
    ) -> list[Step]:
        """Rewrites the stage for a kernel that writes its waist, and whatever must be written beyond that."""
        inside, held = {*steps, *reductions}, [*products, *(x for step in steps for x in step.outputs)]
        waist, done = self._waist(products, steps)
        later = dict.fromkeys(x for step in steps[done:] for x in step.outputs)
        narrow = (x for x in later if item_bytes([x]) <= item_bytes(products[:1]) or self.is_stored_wide(x))
        extra = [value for value in narrow if self.must_be_written(value, inside) and not self.is_alias(value)]
        read = [x for x in (*waist, *later) if x not in extra and not inside.issuperset(self.consumers[x])]
        if item_bytes(read) < item_bytes(waist):  # What is read, such as a mask, is smaller than the waist.
            extra += [value for value in read if value not in waist]
        results, fused = self._with_reductions(stage, waist + extra, steps, reductions)
        beyond_waist = [value for value in results if value in later and value not in waist]
        again = definitions.recomputation(self, steps[done:], fused, waist, beyond_waist)
        if len(extra) > _MAX_EXTRA_RESULTS or not again.is_consistent:
            results, _ = self._with_reductions(stage, waist, steps, reductions)
            again = definitions.Recomputation(True)
        region, after = self._region(stage, inside, results), list(self._after(stage, results, again.own))

        known, beyond = set(results), {self.positions[step] for step in steps[done:]}
        half = min(held, key=lambda value: value.aval.size)  # One weight may hold both halves of a gate.
        for step in after:
            if self.positions[step] in beyond and all(x in known or self.is_small(x, half) for x in step.inputs):
                known.update(step.outputs)
        self.repeatable |= known - self.written
        return [region, *after]

    def _region(self, stage: Stage, inside: Collection[Step], results: Sequence[Value]) -> Step:
        assert stage.products[0].origin
        region = _region(
            self._program(stage, inside, results), scope.marked(stage.products[0].origin, scope.PROVISIONAL)
        )
        self.written.update(results)
        return region

    def _with_reductions(
        self, stage: Stage, values: Sequence[Value], steps: Sequence[Step], reductions: Sequence[Step]
    ) -> tuple[list[Value], set[Step]]:
        """Returns the results of a kernel that writes these values and their worthwhile reductions, and its steps."""
        product = stage.products[0]
        chosen = [x for x in reductions if sums_rows(self, x, product, values) or sums_squares(self, x, values)]
        chosen += [x for x in reductions if x not in chosen and sums_for_router(self, x, product)]
        values = [*values, *(step.outputs[0] for step in chosen)]
        # A call gives all of its results at once.
        return list(dict.fromkeys(x for value in values for x in self.makers[value].outputs)), {*steps, *chosen}

    def _after(self, stage: Stage, results: Collection[Value], own: Collection[Step]) -> Iterator[Step]:
        """Yields the stage's steps for XLA. Those in `own` make and read their own copies of the kernel's results."""
        copies: dict[Value, Value] = {}
        for step in stage.steps:
            is_written = any(value in results for value in step.outputs)
            if step in own:
                copies.update({value: Value(value.aval) for value in step.outputs if is_written})
                inputs, outputs = ([copies.get(x, x) for x in each] for each in (step.inputs, step.outputs))
                original, step = step, replace(step, inputs=inputs, outputs=outputs)
                self.positions[step] = self.positions[original]
                self.makers.update(dict.fromkeys(outputs, step))
                self.elementwise.add(step)
            elif is_written:
                continue
            yield step

    def _affordable(self, epilogue: Epilogue) -> tuple[list[Step], list[Step]]:
        """Returns the elementwise steps and the reductions for which XLA need not write a large input."""
        product, offered = epilogue.products[0], dict.fromkeys(epilogue.steps.values())
        held, steps, reductions = set(epilogue.products), list[Step](), list[Step]()
        for step in offered:
            if all(x in held if x in epilogue.axes else self._is_cheap(x, product) for x in step.inputs):
                if step in self.elementwise:
                    held.update(step.outputs)
                (steps if step in self.elementwise else reductions).append(step)
        return steps, reductions

    def is_recomputed(self, step: Step) -> bool:
        """Returns whether a provisional region's derivative runs the step to get its epilogue's values again.

        In a loop or a call, those steps start from a saved product, which no kernel of this program has written.
        """
        is_own = step in self.elementwise and scope.is_provisional(step.origin)
        return is_own and not all(self.is_small(value, step.outputs[0]) for value in step.inputs)

    def _is_cheap(self, value: Value, product: Value) -> bool:
        """Returns whether an epilogue can read the value without XLA writing a wide array, or one more to keep."""
        source = self.source(value)
        if source in self.written or source in self.repeatable or self.is_small(source, product):
            return True
        if source in self.makers and self.masks_operand(self.makers[source], product):
            return True
        fits = self.makers.get(source) not in self.elementwise or item_bytes([source]) <= item_bytes([product])
        return fits and not self._is_transient(source, product)

    def _is_transient(self, value: Value, product: Value) -> bool:
        """Returns False, since a provisional region that stopped short would make the derivative save the rest."""
        return False

    def _waist(self, products: Sequence[Value], steps: Sequence[Step]) -> tuple[list[Value], int]:
        """Returns the values of the waist, and how many of the steps lead to it."""
        waiting = {value: self.uses(value) for value in products}
        found = list(products), 0
        for count, step in enumerate(steps, 1):
            for value in dict.fromkeys(step.inputs):
                if value in waiting:
                    waiting[value] -= 1
                    if not waiting[value]:
                        del waiting[value]
            waiting.update({value: self.uses(value) for value in step.outputs if self.uses(value)})
            if len(waiting) <= len(found[0]) and item_bytes(waiting) <= item_bytes(products):
                found = list(waiting), count
        return found

    def _program(self, stage: Stage, inside: Collection[Step], results: Sequence[Value]) -> Program:
        """Returns a region's program: the steps that lead to the results, with free or repeated outside steps."""

        def gather(repeatable: Collection[Value]) -> set[Step]:
            def takes(step: Step) -> bool:
                is_wanted = step in inside or any(value in repeatable for value in step.outputs)
                is_free = self.is_free(step) or self.masks_operand(step, stage.products[0].outputs[0])
                return self.written.isdisjoint(step.outputs) and (is_wanted or is_free or self._is_scaling(step, stage))

            return upstream(results, self.makers, takes).union(stage.products)

        steps = gather(self.repeatable)
        repeated = {value for step in steps for value in step.outputs if value in self.repeatable}
        shared = any(step not in steps and not repeated.isdisjoint(step.inputs) for step in stage.steps)
        if shared or not definitions.can_repeat(self, repeated, steps):
            steps = gather(())
        steps.update(step for each in stage.products for x in each.inputs[:2] for step in trail(x, self.makers))
        operands = (self.makers.get(x) for step in stage.products for x in step.inputs)
        steps.update(step for step in operands if step and step.name == "conj")  # A kernel conjugates as it loads.
        ordered = sorted(steps, key=self.positions.__getitem__)
        described = {step: self._described(step, stage, inside, results) for step in stage.products}
        return _closed([described.get(step, step) for step in ordered], results)

    def _is_scaling(self, step: Step, stage: Stage) -> bool:
        """Returns False, since a derivative saves the same with or without such a step in its region."""
        return False

    def _described(self, product: Step, stage: Stage, inside: Collection[Step], results: Sequence[Value]) -> Step:
        """Returns the product as it is, since what surrounds a provisional region is still to change."""
        return product


class _FinalChooser(_Chooser):
    """Chooses for a program that is not differentiated again, and all of whose readers of a value are thus known."""

    def __init__(self, program: Program, trials: Trials) -> None:
        super().__init__(program)
        self._held, self._trials = held_siblings(self, program), trials
        self._shares = shares(program)

    def rewrite(self, stage: Stage) -> list[Step]:
        """Leaves the product unwritten if only reductions leave the kernel.

        A derivative would have to compare its own copy of the product with their results.
        """
        if along_segments := choosing.chosen(self, stage, self._waist):
            inside, results = along_segments
            has_siblings = stage.products[0] in self._shares
            if self._trials.gains(self._program(stage, inside, results), has_siblings):
                return [self._region(stage, inside, results), *self._after(stage, results, ())]
        epilogue = stage.epilogue(self.fusible.__contains__)
        steps, reductions = self._affordable(epilogue)
        inside, held = {*steps, *reductions}, [*epilogue.products, *(x for step in steps for x in step.outputs)]
        if any(x in self.returned or not inside.issuperset(self.consumers[x]) for x in held):
            return self._to_waist(stage, epilogue.products, steps, reductions)
        results = [step.outputs[0] for step in reductions]
        return [self._region(stage, inside, results), *self._after(stage, results, ())]

    def _is_scaling(self, step: Step, stage: Stage) -> bool:
        """Returns whether the step scales an array for the stage's epilogue, which can read that array instead."""
        return self.scales_stored(step) and self.consumers[step.outputs[0]][0] not in stage.products

    def _is_transient(self, value: Value, product: Value) -> bool:
        return is_transient(self, value, self.makers[product])

    def _described(self, product: Step, stage: Stage, inside: Collection[Step], results: Sequence[Value]) -> Step:
        """Tells the product what XLA does before and after its region, on which the gain of a kernel depends."""
        sources = (
            stored_dtype(x, self.makers, lambda y: self.uses(y) > len(stage.products)) for x in product.inputs[:2]
        )
        is_read = len(results) == 1 and self.makers[results[0]].name not in operations.REDUCTIONS
        precedes_pass = is_read and not self.must_be_written(results[0], inside)
        saves_memory = precedes_pass and product in self._held
        share = self._shares.get(product, 1) if len(stage.products) == 1 else 1
        return with_spec(
            product, sources=tuple(sources), precedes_pass=precedes_pass, saves_memory=saves_memory, share=share
        )


def _closed(steps: Sequence[Step], outputs: Sequence[Value]) -> Program:
    """Returns a program of the steps that lead to the outputs. Whatever else they read becomes an input."""
    return enclose(Program((), steps, ()).returning(outputs).steps, outputs)


class _Region(Step):
    """A region step that this module made, and whose program therefore shares values with the one around it."""


def _region(program: Program, origin: core.JaxprEqn | None) -> Step:
    return _Region(region_p, {"program": program, "reuse": ()}, program.inputs, program.outputs, origin)


def _trimmed(program: Program) -> Program:
    """Removes dead steps, and the results of regions that nothing reads."""
    needed, steps = set(program.outputs), []
    for step in reversed(program.steps):
        if isinstance(step, _Region):
            step = _region(_closed(step.params["program"].steps, [x for x in step.outputs if x in needed]), step.origin)
        if has_effects(step) or not needed.isdisjoint(step.outputs):
            steps.append(step)
            needed.update(step.inputs)
    return replace(program, steps=steps[::-1])


def _offer_buffers(program: Program) -> None:
    """Lets each region overwrite the inputs that another region wrote for it alone."""
    readers, written = program.readers(), set[Value]()
    for step in program.steps:
        if isinstance(step, _Region):
            reuse = tuple(index for index, x in enumerate(step.inputs) if x in written and readers[x] == 1)
            step.params = {**step.params, "reuse": reuse}
            written.update(step.outputs)
