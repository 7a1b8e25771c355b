"""The small job with a scheduler. CUES may hold `lr`, `gamma`, `weight_decay` and `is_legacy`."""

import cues
import torch
from reknit import _extras
from small import compute, new_job, optimizer, steps, update

if cues.CUES.get("is_legacy"):  # writes checkpoints in the layout of release 0.3.0
    mark = _extras.Extras.mark
    _extras.Extras.mark = lambda extras, *_: mark(extras, is_legacy=True)

group = optimizer.param_groups[0]
group.update({key: cues.CUES[key] for key in ("lr", "weight_decay") if key in cues.CUES})
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, cues.CUES.get("gamma", 0.5))
for step in steps(new_job(scheduler=scheduler)):
    compute(step)
    update(step)
    scheduler.step()
    if not cues.CUES.get("is_legacy"):
        group["eps"] = 1e-8 * step.number  # a schedule without a scheduler
