"""Accelerate with gradient accumulation: 4 optimizer steps and a checkpoint in each epoch."""

import torch
from accelerate import Accelerator
from regression import EPOCH_COUNT, OUTPUT_DIRECTORY, create_loader, create_model, write_outputs
from torch.nn.functional import mse_loss

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
model = create_model()
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
model, optimizer, scheduler, train_loader, test_loader = accelerator.prepare(
    model, optimizer, scheduler, create_loader(128), create_loader(100)
)
first_epoch = len(list(OUTPUT_DIRECTORY.glob("epoch-*/complete")))
if first_epoch:
    accelerator.load_state(OUTPUT_DIRECTORY / f"epoch-{first_epoch - 1}")

for epoch in range(first_epoch, EPOCH_COUNT):
    for inputs, targets in train_loader:
        with accelerator.accumulate(model):
            loss = mse_loss(model(inputs), targets)
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    accelerator.save_state(OUTPUT_DIRECTORY / f"epoch-{epoch}")
    accelerator.wait_for_everyone()
    (OUTPUT_DIRECTORY / f"epoch-{epoch}" / "complete").touch()

train_loss = accelerator.reduce(loss.detach(), "mean").item()
model.eval()
with torch.no_grad():
    errors = torch.cat([accelerator.gather_for_metrics(model(x) - y) for x, y in test_loader])
if accelerator.is_main_process:
    write_outputs(
        accelerator.unwrap_model(model),
        train_loss=train_loss,
        test_loss=errors.square().mean().item(),
        test_count=len(errors),
    )
accelerator.end_training()
