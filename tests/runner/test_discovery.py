"""Which networks become runs, when they begin and end, and the options that stop a program."""

from pathlib import Path
from textwrap import dedent

import pytest
from runner.commands import LOGS, forked, write

import initwatch


def run(source, *options, status=0, watched=True):
    outcome = forked(*options, write("from common import *\n" + dedent(source)), watched=watched)
    assert outcome.status == status, outcome.stderr
    assert "fault of its own" not in outcome.stderr, outcome.stderr
    return outcome


def recorded_steps(name):
    return sorted({row["step"] for row in initwatch.read(LOGS)[name].layers})


def test_networks_trained_in_turn_are_separate_runs():
    outcome = run("""
        for broken in (False, True, False):
            model = network(broken)
            train(model)
    """)
    assert {name: causes[:1] for name, causes in outcome.causes.items()} == {
        "model": [],
        "model-2": ["init"],
        "model-3": [],
    }


def test_networks_built_together_and_trained_in_turn():
    outcome = run("""
        first, second = network(), network(broken=True)
        optimizers = adam(first), adam(second)
        train(first, optimizers[0], 60)
        train(second, optimizers[1])
    """)
    assert outcome.causes["first"] == []
    assert (outcome.causes["second"][0], outcome.runs["second"].findings[0].step) == ("init", 0)


def test_one_optimizer_makes_one_run_of_several_modules():
    outcome = run("""
        encoder, head = nn.Sequential(nn.Linear(8, 16), nn.ReLU()), nn.Linear(16, 3)
        train(lambda x: head(encoder(x)), adam(encoder, head))
    """)
    (report,) = outcome.runs.values()
    assert report.ok
    assert list(report.layers) == ["encoder.0", "encoder.1", "head"]


@pytest.mark.parametrize("target", ["teacher(x)", "teacher(x).detach()"])
@pytest.mark.parametrize(
    "update",
    ["optimizer.step()", "for p in student.parameters(): p.data -= 0.1 * p.grad"],
    ids=["optimizer", "by hand"],
)
def test_a_teacher_is_not_watched(target, update):
    outcome = run(f"""
        teacher, student = network(), network()
        optimizer = {"adam(student)" if "step" in update else None}
        for x, y in batches(60):
            student.zero_grad()
            (F.mse_loss({target}, out := student(x)) + F.cross_entropy(out, y)).backward()
            {update}
    """)
    assert outcome.causes == {"student": []}
    assert "watching teacher" not in outcome.stderr
    assert [folder.name for folder in Path(LOGS).iterdir()] == ["student"]


def test_every_module_that_is_updated_by_hand_is_watched_in_either_mode():
    outcome = run("""
        body, head = nn.Sequential(nn.Linear(8, 16), nn.ReLU()).eval(), nn.Linear(16, 3).eval()
        for x, y in batches(40):
            F.cross_entropy(head(body(x)), y).backward()
            for parameter in (*body.parameters(), *head.parameters()):
                parameter.data -= 0.1 * parameter.grad
                parameter.grad = None
    """)
    assert outcome.causes == {"body": [], "head": []}


def test_a_network_inside_a_reentrant_checkpoint_is_seen_from_its_first_step():
    outcome = run("""
        from torch.utils.checkpoint import checkpoint
        model = network(broken=True)
        train(lambda x: checkpoint(model, x.requires_grad_(), use_reentrant=True), adam(model))
    """)
    assert (recorded_steps("model")[0], outcome.runs["model"].ok) == (0, False)


def test_a_search_for_the_learning_rate_is_left_out():
    outcome = run("""
        def range_test():
            train(model, torch.optim.SGD(model.parameters(), 1e9))
        model = network()
        range_test()
        model.load_state_dict(network().state_dict())
        train(model)
    """)
    assert (outcome.causes, recorded_steps("model")[0]) == ({"model": []}, 0)


def test_a_trained_network_that_goes_on_as_a_teacher():
    outcome = run("""
        teacher, student = network(), network()
        train(teacher, teacher_optimizer := adam(teacher))
        optimizer = adam(student)
        for x, y in batches(60):
            descend(optimizer, F.mse_loss(student(x), teacher(x)))
    """)
    assert outcome.causes == {"teacher": [], "student": []}


def test_a_run_goes_on_after_another_network_has_been_trained():
    outcome = run("""
        model = network()
        optimizer = adam(model)
        for _ in range(3):
            train(model, optimizer, 20)
            train(nn.Linear(8, 3), steps=3)
    """)
    assert outcome.causes == {"model": [], "Linear": [], "Linear-2": [], "Linear-3": []}
    assert outcome.runs["model"].ok
    assert recorded_steps("model")[0] == 0
    assert recorded_steps("model")[-1] >= 50


def test_a_call_before_the_weights_are_final_is_not_the_start():
    outcome = run("""
        model = network()
        model(X)
        train(spoilt(model, broken=True))
    """)
    assert list(outcome.runs) == ["model"]
    assert outcome.causes["model"][0] == "init"


def test_an_optimizer_of_another_model_is_named():
    outcome = run("""
        optimizer, model = adam(network()), network()
        train(model, optimizer)
    """)
    assert "optimizer" in outcome.runs["model"].findings[0].message


def test_a_network_that_is_never_stepped_is_still_reported():
    outcome = run("""
        model = network()
        optimizer = adam(model)
        for x, y in batches(5):
            F.cross_entropy(model(x), y).backward()
    """)
    assert not outcome.runs["model"].ok


def test_a_network_that_is_never_stepped_beside_one_that_trains():
    outcome = run("""
        forgotten, unused, model = network(), network(), network()
        optimizers = adam(forgotten), adam(unused), adam(model)
        train(lambda x: model(x) + forgotten(x) + unused(x).detach(), optimizers[2], 40)
    """)
    assert {name: report.ok for name, report in outcome.runs.items()} == {"model": True, "forgotten": False}


@pytest.mark.parametrize(
    "source",
    [
        "model = network(); adam(model); model(X)",
        "model = network().eval()\nfor _ in range(40): model(X.requires_grad_()).sum().backward()",
        "model, x = network(), X.requires_grad_(); descend(torch.optim.SGD([x], 0.1), model(x).sum())",
    ],
    ids=["inference", "saliency", "optimising the input"],
)
def test_a_program_that_trains_no_network_gets_one_line(source):
    (line,) = run(source).stderr.splitlines()
    assert "not seen to train" in line
    assert not Path(LOGS).exists()


@pytest.mark.parametrize("before", ["", "model(X)", "initwatch.check(model, lambda: model(X).mean())"])
def test_a_script_with_its_own_watcher_is_not_watched_twice(before):
    outcome = run(f"""
        import initwatch
        model = network()
        optimizer = adam(model)
        {before}
        with initwatch.watch(model, optimizer, log_dir="own") as watcher:
            train(model, optimizer)
        print(watcher.report().ok)
    """)
    assert outcome.stdout == "True\n"
    assert "not seen to train" not in outcome.stderr
    assert not Path(LOGS).exists()


def test_a_resumed_optimizer_gives_the_step():
    source = """
        model = network()
        optimizer = adam(model)
        if os.path.exists("saved"):
            optimizer.load_state_dict(torch.load("saved"))
        train(model, optimizer, 7)
        torch.save(optimizer.state_dict(), "saved")
    """
    run("\n        import os" + source, watched=False)
    run("\n        import os" + source)
    assert recorded_steps("model")[0] == 7


@pytest.mark.parametrize("compiles", ["model = torch.compile(model, **options)", "model.compile(**options)"])
def test_a_compiled_network_is_compiled_once(compiles):
    outcome = run(f"""
        graphs, model = [], nn.Sequential(network(broken=True))
        options = dict(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
        class Net(nn.Sequential):
            def forward(self, x):
                return self[0](x)
        model = Net(*model)
        {compiles}
        train(model)
        print(len(graphs))
    """)
    assert (outcome.stdout, outcome.causes["model"][0]) == ("1\n", "init")


def test_a_large_network_that_was_dropped_is_freed_before_the_next_is_built():
    outcome = run("""
        import weakref
        model = nn.Sequential(*network())
        model.bulk = nn.Parameter(torch.zeros(2**24), requires_grad=False)
        train(model)
        watching = weakref.ref(model)
        del model
        network()
        print(watching())
    """)
    assert (outcome.stdout, outcome.causes) == ("None\n", {"model": []})


def test_copies_made_in_every_step_end_at_the_limit():
    outcome = run("""
        import initwatch.runner.runs
        initwatch.runner.runs.MAX_RUNS = 3
        for _ in range(5):
            train(nn.Linear(8, 3), steps=1)
    """)
    assert len(list(Path(LOGS).iterdir())) == 3
    assert "limit of 3" in outcome.stderr


def test_it_speaks_on_standard_error_wherever_the_script_logs():
    outcome = run("""
        import logging, sys
        logging.basicConfig(stream=sys.stdout, level=logging.INFO)
        train(network(broken=True))
    """)
    assert outcome.stdout == ""
    assert "cause: init" in outcome.stderr


LOOPS_FOR_EVER = """
    model = network({broken})
    optimizer = adam(model)
    try:
        while True:
            try:
                train(model, optimizer, 1)
            except Exception:
                pass
    finally:
        print(int(optimizer.state[model[0].weight]["step"]))
"""


def test_steps_stops_the_program():
    outcome = run(LOOPS_FOR_EVER.format(broken=False), "--steps", "6", "--every", "5")
    assert (outcome.stdout, outcome.runs["model"].ok) == ("6\n", True)
    assert recorded_steps("model")[:2] == [0, 5]
    assert "Traceback" not in outcome.stderr


def test_steps_stops_a_program_whose_network_cannot_be_measured():
    source = """
        model = nn.Linear(8, 3)
        optimizer = adam(model)
        for step, (x, y) in enumerate(batches(100)):
            descend(optimizer, F.cross_entropy(x @ model.weight.T, y))
            print(step)
    """
    outcome = run(source, "--steps", "6")
    assert (outcome.stdout.split()[-1], outcome.runs["model"].ok) == ("5", False)


def test_stop_on_stops_the_program():
    outcome = run(LOOPS_FOR_EVER.format(broken=True), "--stop-on", "warning", status=1)
    assert (outcome.stdout, outcome.causes["model"][0]) == ("1\n", "init")


def test_a_log_dir_that_cannot_be_written_is_refused_before_the_program_starts():
    Path(LOGS).touch()
    outcome = run("print('started')", status=2)
    assert outcome.stdout == ""
    assert LOGS in outcome.stderr
