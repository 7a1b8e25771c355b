"""Lightning Fabric: 4 optimizer steps and a checkpoint in each epoch."""

import torch
from lightning.fabric import Fabric
from regression import EPOCH_COUNT, OUTPUT_DIRECTORY, create_loader, create_model, write_outputs
from torch.nn.functional import mse_loss

fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
plain_model = create_model()
model, optimizer = fabric.setup(plain_model, torch.optim.AdamW(plain_model.parameters(), 0.01))
train_loader, test_loader = fabric.setup_dataloaders(create_loader(128), create_loader(100))
state = {"model": model, "optimizer": optimizer, "next_epoch": 0}
checkpoint_path = OUTPUT_DIRECTORY / "last.ckpt"
if checkpoint_path.exists():
    fabric.load(checkpoint_path, state)

for epoch in range(state["next_epoch"], EPOCH_COUNT):
    for index, (inputs, targets) in enumerate(train_loader):
        is_accumulating = index % 2 == 0
        with fabric.no_backward_sync(model, enabled=is_accumulating):
            loss = mse_loss(model(inputs), targets)
            fabric.backward(loss)
        if not is_accumulating:
            optimizer.step()
            optimizer.zero_grad()
    fabric.save(checkpoint_path, state | {"next_epoch": epoch + 1})

train_loss = fabric.all_reduce(loss.detach()).item()
model.eval()
with torch.no_grad():
    errors = fabric.all_gather(torch.cat([model(x) - y for x, y in test_loader])).flatten()
if fabric.is_global_zero:
    test_loss = errors.square().mean().item()
    write_outputs(plain_model, train_loss=train_loss, test_loss=test_loss, test_count=len(errors))
