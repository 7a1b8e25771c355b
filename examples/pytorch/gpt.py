"""A small GPT over bytes, with tied embeddings and a loss in which every token counts alike.

    reknit run gpt.yaml -- python gpt.py [TEXT_FILE]
    reknit drill gpt-drill.yaml -- python gpt.py [TEXT_FILE]

Paragraphs are cut into samples. The default text is the reference that comes with Python.
"""

import re
import sys
from pathlib import Path

import reknit
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

CONTEXT, WIDTH, HEADS, LAYERS = 96, 96, 4, 2
PADDING = 256


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(PADDING + 1, WIDTH)
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.positions = nn.Parameter(0.02 * torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, HEADS, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(LAYERS)
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, PADDING + 1, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, tokens):
        length = tokens.size(1)
        mask = nn.Transformer.generate_square_subsequent_mask(length, tokens.device)
        hidden = self.tokens(tokens) + self.positions[:length]
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(self.norm(hidden))


def load(file):
    if file:
        text = Path(file).read_bytes()
    else:
        from pydoc_data.topics import topics

        text = "\n\n".join(topics.values()).encode()
    paragraphs = [b" ".join(part.split()) for part in re.split(rb"\n\s*\n", text)]
    pieces = (p[i : i + CONTEXT + 1] for p in paragraphs for i in range(0, len(p) - 1, CONTEXT))
    return [torch.tensor(list(piece)) for piece in dict.fromkeys(pieces)]


def pad(samples):
    return pad_sequence(samples, batch_first=True, padding_value=PADDING)


def main(file=None):
    reknit.init()
    device = reknit.device()
    samples = load(file)
    test = samples[::20]
    del samples[::20]
    model = GPT().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.005)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(1, (n + 1) / 20))
    job = reknit.Job(model=model, optimizer=optimizer, scheduler=scheduler)

    def loss_and_tokens(batch):
        inputs, targets = batch[:, :-1].to(device), batch[:, 1:].to(device)
        loss = cross_entropy(model(inputs).flatten(0, 1), targets.flatten(), ignore_index=PADDING)
        return loss, (batch[:, 1:] != PADDING).sum()

    for step in job.steps(samples, batch_size=32, shares=8, epochs=2, collate_fn=pad):
        for batch in step:
            loss, step.weight = loss_and_tokens(batch)
            loss.backward()
            step.log(loss=loss)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    def totals(batch):
        loss, tokens = loss_and_tokens(batch)
        return loss * tokens, tokens

    loss, tokens = job.evaluate(test, totals, batch_size=32, reduce="sum", collate_fn=pad)
    print(f"test loss: {loss / tokens:.3f} nats a byte")


if __name__ == "__main__":
    main(*sys.argv[1:])
