"""Lightning's Trainer: 4 optimizer steps and a checkpoint in each epoch.

With `manual` as its second argument it uses manual optimization.
"""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from regression import EPOCH_COUNT, OUTPUT_DIRECTORY, create_loader, create_model, write_outputs
from torch import nn
from torch.nn.functional import mse_loss


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = sys.argv[2:] != ["manual"]
        # Under manual optimization buffers stay local, and a checkpoint has only rank 0's.
        self.model = create_model() if self.automatic_optimization else create_model(nn.LayerNorm)

    def training_step(self, batch, _index):
        loss = mse_loss(self.model(batch[0]), batch[1])
        self.log("train_loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def validation_step(self, batch, _index):
        self.log("test_loss", mse_loss(self.model(batch[0]), batch[1]), sync_dist=True)
        self.log("test_count", float(len(batch[0])), reduce_fx="sum", sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


module = Regression()
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_epochs=EPOCH_COUNT,
    callbacks=[ModelCheckpoint(OUTPUT_DIRECTORY, save_last=True)],
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(module, create_loader(64), create_loader(100), ckpt_path="last")
results = {name: value.item() for name, value in sorted(trainer.callback_metrics.items())}
if trainer.is_global_zero:
    write_outputs(module.model, **results)
