"""Fine-tunes the last block of distilgpt2, and its tied embeddings."""

from pydoc_data.topics import topics

import cues
import reknit
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"

reknit.init()
model = AutoModelForCausalLM.from_pretrained(NAME).train()
model.transformer.h[:5].requires_grad_(False)
model.gradient_checkpointing_enable()
tokenizer = AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
lines = [line for line in topics["assignment"].splitlines() if len(line) > 50][:16]
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4, fused=True)


def collate(texts):
    return tokenizer(texts, padding=True, return_tensors="pt")


job = reknit.Job(model=model, optimizer=optimizer)
steps = job.steps(lines, batch_size=4, shares=2, steps=12, collate_fn=collate)
cues.announce()
for step in steps:
    for batch in step:
        step.weight = batch["attention_mask"][:, 1:].sum()
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        loss = model(**batch, labels=labels).loss
        loss.backward()
        step.log(loss=loss)
        cues.in_share(step)
    optimizer.step()
    optimizer.zero_grad()
    cues.in_update(step)
