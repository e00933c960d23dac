"""Findings as text in Weights & Biases and MLflow, through their real clients: offline, and on a local store."""

import pickle
from pathlib import Path

import mlflow
import pytest
import pytorch_lightning as pl
import transformers
import wandb
from pytorch_lightning.loggers import MLFlowLogger, WandbLogger
from setups import harness
from setups.fitting import QUIET, Module, loader

from initwatch import InitWatchCallback, TransformersCallback

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def local_trackers(tmp_path, monkeypatch):
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CONSOLE": "off"}
    settings |= {f"WANDB_{kind}DIR": str(tmp_path) for kind in ("", "CACHE_", "CONFIG_", "DATA_")}
    settings |= {"MLFLOW_TRACKING_URI": (tmp_path / "store").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    for name, value in (settings | {"MLFLOW_DISABLE_TELEMETRY": "true"}).items():
        monkeypatch.setenv(name, value)
    yield
    wandb.finish()
    wandb.teardown()
    mlflow.set_tracking_uri(None)


def in_wandb():
    return wandb.run.summary["initwatch/verdict"], wandb.run.summary["initwatch/findings"]


def in_mlflow():
    (run,) = mlflow.search_runs(search_all_experiments=True, output_format="list")
    (text,) = Path("store").rglob("artifacts/initwatch/findings.txt")
    return run.data.tags["initwatch/verdict"], text.read_text()


def assert_tells_of(finding, verdict, text):
    assert finding.cause == "init"
    assert finding.rule in verdict
    assert finding.message in " ".join(text.split())


def fit(callbacks, logger, faulty):
    trainer = pl.Trainer(callbacks=callbacks, max_epochs=1, **QUIET | {"logger": logger})
    trainer.fit(harness.initialised(Module, faulty=faulty), loader())


def test_lightnings_loggers_have_the_findings_from_the_first_step():
    callback, seen = InitWatchCallback(), []
    reader = pl.callbacks.LambdaCallback(on_train_batch_end=lambda *_: seen or seen.extend([in_wandb(), in_mlflow()]))
    fit([callback, reader], [WandbLogger(), MLFlowLogger(tracking_uri=mlflow.get_tracking_uri())], faulty=True)
    for tracked in (*seen, in_wandb(), in_mlflow()):
        assert_tells_of(callback.findings[0], *tracked)
    assert "step 0." in seen[0][0]
    assert f"step {callback.report().step}." in in_mlflow()[0]
    assert pickle.loads(pickle.dumps(callback)).findings == callback.findings


def test_a_sound_run_says_so():
    fit([InitWatchCallback()], MLFlowLogger(tracking_uri=mlflow.get_tracking_uri()), faulty=False)
    assert in_mlflow()[0].startswith("No alarm")


def test_a_tracker_that_fails_is_named_once_and_training_goes_on(caplog):
    Path("a file").touch()
    callback = InitWatchCallback()
    fit([callback], MLFlowLogger(tracking_uri=mlflow.get_tracking_uri(), artifact_location="a file"), faulty=False)
    assert caplog.text.count("gets no more findings") == 1
    assert callback.report().ok


def test_transformers_report_to():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, **sizes))
    model.lm_head.weight.data *= 1e4
    quiet = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments("out", max_steps=3, report_to=["wandb", "mlflow"], **quiet)
    sentences = [{"input_ids": [*range(start, start + 8)], "labels": [*range(8)]} for start in range(12)]
    callback = TransformersCallback()
    transformers.Trainer(model, arguments, train_dataset=sentences, callbacks=[callback]).train()
    for tracked in (in_wandb(), in_mlflow()):
        assert_tells_of(callback.findings[0], *tracked)
