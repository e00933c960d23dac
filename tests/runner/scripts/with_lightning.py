import argparse

import lightning
import torch
from common import F, X, Y, adam, network, print_bits


class Classifier(lightning.LightningModule):
    def __init__(self, broken):
        super().__init__()
        self.layers = network(broken)

    def training_step(self, batch):
        return F.cross_entropy(self.layers(batch[0]), batch[1])

    validation_step = training_step

    def configure_optimizers(self):
        return adam(self)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--broken", action="store_true")
    parser.add_argument("--strategy", default="auto")
    parser.add_argument("--devices", type=int, default=1)
    arguments = parser.parse_args()
    model, loader = Classifier(arguments.broken), torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X, Y), 32)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(
        accelerator="cpu", strategy=arguments.strategy, devices=arguments.devices, max_epochs=2, logger=False, **quiet
    )
    trainer.fit(model, loader, loader)
    if trainer.is_global_zero:
        print_bits(model)
