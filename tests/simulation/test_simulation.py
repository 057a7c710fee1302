"""The promises under faults. A failure names its seed and the command that replays it."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from simulation import faulty, hooks
from simulation.bugs import BUGS
from simulation.people import ACTIONS
from simulation.provider import FAULTS
from simulation.seams import replaced
from simulation.workflows import WorkflowWorld
from simulation.world import World

MAX_SEEDS_TO_FIND_A_BUG = 3000
# These are tried first, to save time. A change to the code may make another seed find the bug.
FOUND_BY = {
    "a_call_is_checked_again_after_its_approval": 32,
    "a_cut_parts_a_call_from_its_result": 55,
    "a_handoff_keeps_the_old_instructions": 24,
    "a_message_is_not_listed_as_owed": 17,
    "a_private_question_is_stored": 55,
    "a_redacted_report_stays_in_the_childs_log": 14,
    "a_store_fault_drops_a_result": 178,
    "an_append_skips_the_fence": 14,
    "an_approved_call_is_not_judged_again": 30,
    "an_outage_fails_a_queued_message": 29,
    "erasure_leaves_objects": 183,
    "recovery_reruns_any_call": 22,
    "the_encoder_misses_an_edit": 49,
    "the_summariser_is_not_shown_results": 39,
}
ONLY_FAULT = {"a_store_fault_drops_a_result": "outage"}  # in a mix of faults it is too rare


def run(seeds, kind=World):
    counts = Counter()
    for seed in seeds:
        if (world := kind(seed).run()).failure:
            pytest.fail(world.report(), pytrace=False)
        counts += world.counts
    return counts


def test_the_promises_hold_under_faults():
    counts = run(range(20))
    assert counts["fault: crash"] and counts["fault: lost lease"] and counts["event: PrefixCut"]


@pytest.mark.parametrize("count", [12, pytest.param(300, marks=pytest.mark.slow)])
def test_the_promises_hold_for_workflows_under_faults(count):
    counts = run(range(count), WorkflowWorld)
    assert counts["fault: crash"] and counts["run: completed"] and counts["event: StepAwaits"]


def test_a_seed_replays_exactly():
    first = [World(seed).run().digest() for seed in range(4)]
    assert [World(seed).run().digest() for seed in reversed(range(4))] == first[::-1]
    assert len(set(first)) == 4


@pytest.mark.slow
@pytest.mark.parametrize("seed", [11, 12, 13])
def test_the_printed_command_replays_a_seed_in_another_process(seed):
    world, root = World(seed).run(), Path(__file__).parents[2]
    assert world.report().endswith(f"PYTHONPATH=tests python -m simulation {seed}")
    replayed = subprocess.run(
        [sys.executable, "-m", "simulation", str(seed)],
        cwd=root,
        env=os.environ | {"PYTHONPATH": "tests", "PYTHONHASHSEED": str(seed)},
        capture_output=True,
        check=True,
    )
    assert world.digest().encode() in replayed.stdout


@pytest.mark.slow
def test_the_promises_hold_in_hundreds_of_runs_that_meet_every_fault():
    counts = run(range(20, 540))
    wanted = [f"action: {name}" for name in ACTIONS] + [f"fault: model: {name}" for name in FAULTS]
    wanted += [f"fault: store error {when} a commit" for when in ("before", "after")]
    wanted += [f"fault: component: {name}" for name in faulty.FAULTS]
    wanted += ["fault: lease lost in a store outage", "fault: model: outage", "event: TurnDelayed"]
    wanted += [f"fault: hook: {name}" for name in hooks.FAULTS]
    wanted += [f"hook: {name} asks" for name in hooks.HOOKS[1:]]
    wanted += ["event: HandedOff", "event: CopiesErased"]
    wanted += [f"erased: a {what}" for what in ("memory", "thread", "user")]
    assert [name for name in wanted if not counts[name]] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_found(name):
    promise, change = BUGS[name]
    with replaced(change):
        seeds = [FOUND_BY.get(name, 0), *range(MAX_SEEDS_TO_FIND_A_BUG)]
        worlds = (World(seed, ONLY_FAULT.get(name)).run() for seed in seeds)
        found = next((w for w in worlds if w.failure and w.failure[0] == promise), None)
    assert found, f"no seed breaks {promise}"
    print(f"{name!r}: {found.seed},")
    assert not World(found.seed, ONLY_FAULT.get(name)).run().failure
