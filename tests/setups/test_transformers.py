"""TransformersCallback, on a tiny BERT with random weights."""

from functools import partial

import pytest
import torch
from setups import harness
from setups.harness import assert_silent, logged
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainerCallback, TrainingArguments

from initwatch import TransformersCallback

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CONFIG = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SAMPLES = 16


def bert(dropout=0.1):
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return BertForSequenceClassification(BertConfig(**CONFIG, intermediate_size=64, **rates))


def batch(step):
    tokens = torch.randint(1, 50, (SAMPLES, 8), generator=torch.Generator().manual_seed(step))
    return {"input_ids": tokens, "labels": tokens[:, 0] % 2}


class Samples(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (
            {key: values[row] for key, values in batch(step).items()}
            for step in range(2 * harness.STEPS)
            for row in range(SAMPLES)
        )


class Run(harness.Run):
    def __init__(self, build=bert, *, faulty=False, **options):
        super().__init__(build, **options)
        torch.manual_seed(0)
        self.model = build()
        if faulty:
            torch.nn.init.normal_(self.model.classifier.weight, std=100.0)


class KeepsStates(TrainerCallback):
    def __init__(self, run):
        self.states = run.states

    def on_step_begin(self, args, state, control, model, **kwargs):
        self.states[state.global_step] = harness.bits(model)


def trainer_for(run, callback_options=None, micro_batches=1, **options):
    run.watcher = TransformersCallback(**callback_options or {}) if run.watched else None
    defaults = {"max_steps": harness.STEPS, "save_strategy": "no", "max_grad_norm": 1e-3}
    arguments = TrainingArguments(
        run.log_dir,
        per_device_train_batch_size=SAMPLES // micro_batches,
        gradient_accumulation_steps=micro_batches,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        **defaults | options,
    )
    callbacks = [KeepsStates(run), *([run.watcher] if run.watched else [])]
    trainer = Trainer(run.model, arguments, train_dataset=Samples(), callbacks=callbacks)
    trainer.model_accepts_loss_kwargs = False  # or it would add up BERT's micro-batch losses and not average them
    return trainer


def train(run, callback_options=None, **options):
    trainer = trainer_for(run, callback_options, **options)
    trainer.train()
    return trainer


def assert_init_fault(callback):
    assert callback.report().notes == ()
    assert [(finding.cause, finding.step) for finding in callback.findings if finding.is_alarm] == [("init", 0)]


def assert_dense_figures(run, step, build, tolerance=1e-3, autocast=False):
    model = harness.restored(build, run.states[step])

    def backward(_):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(**batch(step)).loss
        loss.backward()

    dense = {name: module for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    expected = harness.reference(torch.nn.ModuleList(dense.values()), backward)
    layers = run.record(step).layers
    harness.assert_figures({str(index): layers[name] for index, name in enumerate(dense)}, expected, tolerance)


@pytest.mark.parametrize(
    ("options", "dropout"),
    [({}, 0.1), ({"micro_batches": 2}, 0.0), ({"gradient_checkpointing": True}, 0.1), ({"bf16": True}, 0.1)],
    ids=["clipped", "accumulated", "checkpointed", "bfloat16"],
)
def test_training(options, dropout):
    build = partial(bert, dropout)
    run = harness.assert_unchanged(partial(train, **options), build, Run)
    assert logged(run.log_dir).recorded_steps == [0, 1, 2, 4]
    for step in harness.COMPARED_STEPS:
        assert_dense_figures(run, step, build, autocast="bf16" in options)
    faulty = Run(build, faulty=True)
    train(faulty, **options)
    assert_init_fault(faulty.watcher)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="transformers cannot be compiled with this torch")
def test_compiled():
    def compiled(run):
        torch.compiler.reset()
        train(run, torch_compile_backend="eager")

    run = harness.assert_unchanged(compiled, bert, Run)
    assert run.watcher.report().replayed
    assert_dense_figures(run, 4, bert)


def test_fix():
    harness.assert_unchanged(partial(train, callback_options={"fix": True}), bert, Run)
    run = Run(faulty=True)
    train(run, {"fix": True})
    assert "classifier.weight" in run.watcher.repair.changed
    assert_silent(run.watcher)


def test_stop_on():
    assert train(Run(faulty=True), {"stop_on": "warning"}).state.global_step == 1


def test_resume_continues_the_steps_and_is_never_repaired():
    first = Run(faulty=True)
    train(first, {"every": 1}, max_steps=3, save_strategy="steps", save_steps=3)
    run = Run(log_dir=first.log_dir)
    trainer_for(run, {"every": 1, "fix": True}).train(resume_from_checkpoint=True)
    assert run.watcher.repair is None
    assert logged(run.log_dir).recorded_steps == [0, 1, 2, 3, 4]
    assert_init_fault(run.watcher)


def test_nothing_stays_attached_after_an_exception():
    class Raises(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 2:
                raise KeyboardInterrupt

    run = Run(faulty=True)
    trainer = trainer_for(run)
    trainer.add_callback(Raises())
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    run.model(**batch(0)).loss.backward()
    harness.assert_detached(run.model, trainer.optimizer.optimizer)
    assert_init_fault(run.watcher)
