import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from initwatch.runner.options import Options, Program, parse

WORDS = st.sampled_from(["--steps", "--st", "-m", "--", "-h", "--log-dir=x"]) | st.text(max_size=4)
COUNTS = st.none() | st.integers(1, 10**9)


@given(COUNTS, COUNTS, st.sampled_from([None, "error"]), st.booleans(), st.lists(WORDS, max_size=4))
def test_what_follows_the_program_is_its_own(every, steps, stop_on, is_module, arguments):
    options = Options("s3://bucket/a=b", every, steps, stop_on)
    command = [*options.as_arguments(), *["-m"] * is_module, "train", *arguments]
    assert parse(command) == (options, Program("train", is_module, arguments))


@pytest.mark.parametrize(
    ("command", "program"), [(["-mtrain"], Program("train", True, [])), (["--", "-m.py"], Program("-m.py", False, []))]
)
def test_other_spellings(command, program):
    assert parse(["--log-dir", "logs", *command]) == (Options(os.path.abspath("logs")), program)


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ([], "name a script"),
        (["-m"], "name a script"),
        (["--steps", "0", "train.py"], "1 or more"),
        (["--every", "train.py"], "1 or more"),
        (["--stop-on", "fatal", "train.py"], "invalid choice"),
        (["-u", "train.py"], "unrecognized arguments: -u"),
    ],
)
def test_a_bad_command_names_its_fault(command, complaint, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(command)
    assert complaint in capsys.readouterr().err
