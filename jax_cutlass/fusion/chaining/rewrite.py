"""Divides a program into phases, each of which is some steps for XLA and then one chain."""

from collections import defaultdict
from collections.abc import Callable, Collection

from jax_cutlass.chains.primitive import chain_p
from jax_cutlass.chains.stages import ProductStage
from jax_cutlass.chains.weights import may_be_thin
from jax_cutlass.fusion.chaining.builder import Builder, is_heavy
from jax_cutlass.fusion.chaining.demands import Conflict, Demands
from jax_cutlass.fusion.chaining.facts import Facts
from jax_cutlass.ir.program import Program, Step, Value, has_effects
from jax_cutlass.lowering.target import Target

MIN_WEIGHTS = 2**18  # XLA's own kernels start sooner, which counts where a launch has fewer weights than this.


def with_chains(program: Program, target: Callable[[], Target]) -> Program:
    """Returns the program with a step for each chain that is expected to gain, or the same one if there is none."""
    if not any(map(may_be_thin, program.steps)) or not target().allows_rewrites:
        return program
    gpu = target().gpu
    assert gpu
    facts, barred = Facts(program, gpu), set[Value]()
    while True:
        try:
            steps = _chained(facts, barred)
        except Conflict as conflict:
            barred |= conflict.args[0]
        else:
            return Program(program.inputs, steps, program.outputs).pruned() if steps else program


def _chained(facts: Facts, barred: Collection[Value]) -> list[Step] | None:
    builders, before, inside = _phases(facts, barred)
    needed, steps, chained, conflicts = set(facts.returned), list[Step](), set[Step](), set[Value]()

    def keep(candidates: list[Step], made: Collection[Value] = ()) -> None:
        for step in reversed(candidates):
            if has_effects(step) or any(x in needed and x not in made for x in step.outputs):
                steps.append(step)
                needed.update(step.inputs)

    for phase in reversed(range(max([*before, *inside]) + 1)):
        try:
            chain = Demands(builders[phase], needed).chain() if _gains(builders[phase]) else None
        except Conflict as conflict:  # Those of all phases are gathered, so that few attempts are needed.
            chain = None
            conflicts |= conflict.args[0]
        if chain:
            own, like = chain.program, next(filter(may_be_thin, inside[phase])).origin
            keep(inside[phase], set(own.outputs))
            keep([Step(chain_p, {"chain": chain}, own.inputs, own.outputs, like)])
            chained.update(own.steps)
        else:
            keep(inside[phase])
        keep(before[phase])
    if conflicts:
        raise Conflict(conflicts)
    return _restored(steps[::-1], facts, chained) if chained else None


def _phases(
    facts: Facts, barred: Collection[Value]
) -> tuple[dict[int, Builder], dict[int, list[Step]], dict[int, list[Step]]]:
    """Returns the builder of each phase, the steps that must precede its chain, and those that it has taken in."""
    builders = defaultdict[int, Builder](lambda: Builder(facts, barred))
    before, inside = defaultdict[int, list[Step]](list), defaultdict[int, list[Step]](list)
    phases, last_effect = dict[Value, int](), 0
    for step in facts.program.steps:
        phase = max([last_effect if has_effects(step) else 0, *(phases.get(value, 0) for value in step.inputs)])
        follows = any(value in builders[phase].ready for value in step.inputs)
        is_taken = (follows or is_heavy(step)) and builders[phase].add(step)
        if follows and not is_taken:
            phase += 1
            is_taken = is_heavy(step) and builders[phase].add(step)
        (inside if is_taken else before)[phase].append(step)
        phases.update(dict.fromkeys(step.outputs, phase))
        last_effect = phase if has_effects(step) else last_effect
    return builders, before, inside


def _gains(builder: Builder) -> bool:
    """Returns whether a chain has launches to overlap, and weights that are worth a product kernel's start."""
    launches = [stage.members for stage in builder.stages if isinstance(stage, ProductStage) and stage.members]
    weights = sum(member.product.weight.values.aval.size for members in launches for member in members)
    return len(builder.stages) > 1 and bool(launches) and weights >= MIN_WEIGHTS * len(launches)


def _restored(steps: list[Step], facts: Facts, chained: Collection[Step]) -> list[Step]:
    """Puts back each step whose expansion no chain has any part of, and that lies in one piece."""
    kept = {facts.originals.get(step) for step in chained}
    places = defaultdict[Step, list[int]](list)
    for index, step in enumerate(steps):
        if (original := facts.originals.get(step)) and original not in kept:
            places[original].append(index)
    made = {value: index for index, step in enumerate(steps) for value in step.outputs}
    found: list[Step | None] = list(steps)
    for original, own in places.items():
        if all(made.get(x, -1) < own[0] and (x in made or x not in facts.makers) for x in original.inputs):
            for index in own:
                found[index] = original if index == own[0] else None
    return [step for step in found if step]
