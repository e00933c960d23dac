"""In Lightning, one callback finds the bad start and, with `fix=True`, repairs it before the first update."""

import pytorch_lightning as pl
import torch
from common import accuracy, batches, deep_relu_network, fresh_log_dir, print_tensorboard_command
from torch.nn.functional import cross_entropy

import initwatch


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = deep_relu_network()

    def training_step(self, batch, batch_idx):
        inputs, targets = batch
        loss = cross_entropy(self.network(inputs), targets)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


torch.manual_seed(0)
log_dir = fresh_log_dir("lightning_trainer")
model = Classifier()
callback = initwatch.InitWatchCallback(fix=True)  # without `fix`, it diagnoses and changes nothing
trainer = pl.Trainer(
    callbacks=[callback],
    max_epochs=10,
    accelerator="cpu",
    default_root_dir=log_dir,
    log_every_n_steps=10,
    enable_checkpointing=False,
)
trainer.fit(model, batches())

test_accuracy = accuracy(model.network)
print(f"\nTest accuracy: {test_accuracy:.0%}")
print_tensorboard_command(log_dir)
