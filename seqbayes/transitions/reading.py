"""From what a user passes to `predict`, the transition of each unknown that moves."""

import functools
from collections.abc import Mapping
from typing import Any

from seqbayes.dist import Distribution
from seqbayes.dist.base import require_distribution
from seqbayes.dist.namesakes import is_belief
from seqbayes.errors import ModelError, shorten, suggest
from seqbayes.hidden import owner_of, shown
from seqbayes.transitions.base import Redraw, Transition
from seqbayes.transitions.linear import Linear
from seqbayes.transitions.processes import Process
from seqbayes.transitions.renewal import Forget


def read_transitions(given: Any, unknowns: tuple[str, ...]) -> dict[str, Transition]:
    return _by_unknown(given if isinstance(given, Mapping) else _for_all(given, shown(unknowns)), unknowns)


def _for_all(step: Any, unknowns: tuple[str, ...]) -> Mapping[Any, Any]:
    """A transition that was given with no name."""
    if isinstance(step, Linear):
        return {unknowns: step}
    if len(unknowns) > 1 and not (isinstance(step, Forget) and isinstance(step.toward, dict)):
        if isinstance(step, Forget):
            raise ModelError(
                f"Forget acts on the joint density. Give toward={{name: distribution}} for {', '.join(unknowns)}."
            )
        step = step if isinstance(step, Process) else _read_transition(step)
        raise ModelError(f"say which unknown moves: {{{unknowns[0]!r}: {shorten(step)}}}.")
    return dict.fromkeys(unknowns, step)


def _by_unknown(given: Mapping[Any, Any], unknowns: tuple[str, ...]) -> dict[str, Transition]:
    """A key is an unknown, or for a `Linear` several: in a tuple, or between commas."""
    steps: dict[str, Transition] = {}
    for key, each in given.items():
        names = tuple(map(str.strip, key.split(","))) if isinstance(key, str) and "," in key else key
        names = names if isinstance(names, tuple) else (names,)
        if isinstance(each, Process):
            step, names = _evolution(each, key, given, unknowns)
        elif isinstance(step := _read_transition(each), Linear):
            # It may be listed under each of its unknowns, as it is in a move.
            group = step.names or (unknowns if len(step.slopes) > len(names) else ())
            group = group if key in group and all(given.get(name) == step for name in group) else names
            if len(group) != len(step.slopes):
                raise ModelError(
                    f"{step} is given for {', '.join(map(str, group))}. Give it a row for each unknown that it moves: "
                    'the whole state, or those that are named, as in "a, b".'
                )
            step = step if step.names == group else step.on(group)
        elif len(names) != 1:
            raise ModelError(f"only Linear moves several unknowns. Give each of {shorten(key)} its own {step}.")
        for name in names:
            _require_unknown(name, unknowns)
            if name in steps:
                raise ModelError(f'"{name}" is moved twice. Give it one transition.')
            steps[name] = step
    return steps


def _require_unknown(name: Any, unknowns: tuple[str, ...]) -> None:
    if name not in unknowns:
        raise ModelError(f'"{shorten(name)}" is not an unknown, so it cannot move. {suggest(name, unknowns)}')


def _evolution(
    process: Process, name: Any, given: Mapping[Any, Any], unknowns: tuple[str, ...]
) -> tuple[Transition, tuple[str, ...]]:
    """A process as a transition, and the unknowns that it moves."""
    _require_unknown(name, unknowns)
    step = _transition_of(process, name)
    names = step.names if isinstance(step, Linear) else (name,)
    if {*names} != {each for each in unknowns if owner_of(each) == name or each in names}:
        raise ModelError(f'the prior of "{name}" was not {shorten(process, 100)}. Give the same process for both.')
    # The priors are often passed whole as the transition, but among transitions a distribution means a fresh draw.
    for other in (other for other, each in given.items() if isinstance(each, Distribution) and not each.names):
        raise ModelError(
            f'beside a process, {shorten(given[other])} looks like the prior of "{other}", but would draw it afresh '
            "at every step. Leave it out of the transition; or, for fresh draws, move it in a predict of its own."
        )
    return step, names


@functools.lru_cache(maxsize=64)
def _transition_of(process: Process, name: str) -> Transition:
    return process.transition(name)


def _read_transition(step: Any) -> Transition:
    if isinstance(step, Transition):
        return step
    if isinstance(step, Distribution) or is_belief(step):
        return Redraw(require_distribution(step, "a transition"))
    raise ModelError(
        f"{shorten(repr(step))} is not a transition. Give one such as RandomWalk(sd), Markov(table) or a distribution."
    )
