"""Unedited scripts: the same bits as under `python`, silent when sound, and diagnosed from step 0 when broken."""

import pytest
from runner.commands import SCRIPTS, forked

# Each script's runs; `--broken` spoils the first.
RUNS = {
    "with_a_plain_loop": ["model"],
    "with_updates_by_hand": ["model"],
    "with_adversaries": ["critic", "generator"],
    "with_lightning": ["model"],
    "with_transformers": ["model"],
    "with_stable_baselines3": ["ActorCriticPolicy", "QNetwork", "Actor", "ContinuousCritic"],
    "with_skorch": ["module"],
}


@pytest.mark.parametrize("script", RUNS)
def test_a_sound_script(script):
    plain = forked(SCRIPTS / f"{script}.py", watched=False)
    watched = forked(SCRIPTS / f"{script}.py")
    assert (plain.status, watched.status, watched.stdout) == (0, 0, plain.stdout), watched.stderr
    assert watched.causes == {name: [] for name in RUNS[script]}, watched.stderr
    assert all(report.ok for report in watched.runs.values()), watched.stderr
    assert "tensorboard --logdir" in watched.stderr.splitlines()[-1]


@pytest.mark.parametrize("script", RUNS)
def test_a_broken_script(script):
    watched = forked(SCRIPTS / f"{script}.py", "--broken")
    first = watched.runs[RUNS[script][0]].findings[0]
    assert (watched.status, first.cause, first.step) == (0, "init", 0), watched.stderr
    assert first.rule in watched.stderr
