"""The suite passes sound engines, and catches broken ones. Each of those is a sound one with one fault."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
DRAFTS = "drafts_are_accepted_as_far_as_they_are_what_single_steps_draw"
GOING_BACK, GONE = "going_back_to_a_snapshot_equals_a_cold_run", "a_state_that_is_gone_is_not_made_up"
IMPORTED = "an_imported_snapshot_equals_a_cold_run"
CAUGHT_BY = {
    "WrongNorm": "it_matches_the_reference",
    "NormsBetweenStages": "split_equals_whole",
    "TurnsFromZero": "incremental_equals_prefill",
    "WrongOwnSample": "step_equals_the_four_methods",
    "SortsRows": "interleaved_requests_stay_apart",
    "ForkSharesItsSource": "a_fork_equals_a_cold_run",
    "NeverRewinds": "a_rewind_equals_a_cold_run",
    "NeverGoesBack": f"{GOING_BACK}[state]",
    "UsesUpASnapshot": f"{GOING_BACK}[state]",
    "StartsAfreshWithoutAState": f"{GONE}[state]",
    "ImportsNoState": f"{IMPORTED}[state]",
    "IgnoresRelease": "a_released_sequence_is_forgotten",
    "Leaks": "release_frees_memory",
    "OwnDice": "seeds_repeat_and_draw_what_every_engine_draws",
    "AlwaysGreedy": "seeds_repeat_and_draw_what_every_engine_draws",
    "FirstRowsDice": "each_row_of_a_batch_is_sampled_by_its_own_settings_and_position",
    "SameNoiseEachStep": "each_row_of_a_batch_is_sampled_by_its_own_settings_and_position",
    "NoAlternatives": "each_row_of_a_batch_is_sampled_by_its_own_settings_and_position",
    "Unsteered": "a_steered_row_draws_what_its_sampler_does_and_reports_the_models_own_log_probability",
    "Eager": "importing_the_plugin_imports_no_framework",
}


@pytest.fixture(scope="module")
def verdicts():
    """Each broken engine takes only the check that is meant to catch it."""
    cases = [f"Test{name}::test_{check}" for name, check in CAUGHT_BY.items()] + ["TestSound", "TestFourMethods"]
    command = [sys.executable, "-m", "pytest", "-v", "--tb=no", "-p", "no:cacheprovider"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(HERE), str(HERE.parents[1] / "examples/numpy_engine/src")])}
    done = subprocess.run(
        command + [f"{HERE / 'broken_engines.py'}::{case}" for case in cases],
        env=env,
        text=True,
        capture_output=True,
        check=False,
    )
    print(done.stdout, done.stderr)
    return {(name, check): word for name, check, word in re.findall(r"::Test(\w+)::test_(\S+) ([A-Z]+)", done.stdout)}


def test_each_fault_is_caught_by_its_check_and_sound_engines_pass(verdicts):
    assert {name: verdicts.pop((name, check)) for name, check in CAUGHT_BY.items()} == dict.fromkeys(
        CAUGHT_BY, "FAILED"
    )
    assert len(verdicts) == 2 * 22
    assert {case: word for case, word in verdicts.items() if word != "PASSED"} == {
        ("FourMethods", check): "SKIPPED"
        for check in (
            "a_fork_equals_a_cold_run",
            "a_rewind_equals_a_cold_run",
            "importing_the_plugin_imports_no_framework",
            DRAFTS,
        )
    } | {("Sound", DRAFTS): "SKIPPED"} | {
        (name, check): "SKIPPED"
        for name in ("Sound", "FourMethods")
        for check in (
            "an_imported_cache_equals_a_cold_run",
            *(f"{each}[{kind}]" for each in (GOING_BACK, GONE, IMPORTED) for kind in ("window", "state")),
        )
    }
