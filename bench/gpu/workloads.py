"""GPT-2 small and ResNet-50, with random weights and data, for the GPU benchmarks and tests."""

import torch
from torch import nn

DEVICE = "cuda"


class Gpt2:
    """Without dropout, and with the vocabulary padded to a multiple of 64, which is fastest."""

    VOCABULARY_SIZE, SEQUENCE_LENGTH = 50304, 1024

    def __init__(self):
        from transformers import GPT2Config, GPT2LMHeadModel

        config = GPT2Config(
            vocab_size=self.VOCABULARY_SIZE,
            activation_function="gelu_pytorch_tanh",
            use_cache=False,
            **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
        )
        with torch.device(DEVICE):
            self.model = GPT2LMHeadModel(config)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)

    def create_batch(self, sample_count):
        shape = (2, sample_count, self.SEQUENCE_LENGTH)
        return torch.randint(self.VOCABULARY_SIZE, shape, device=DEVICE).unbind()

    @torch.autocast(DEVICE, torch.bfloat16)
    def compute_loss(self, model, batch):
        tokens, labels = batch
        return nn.functional.cross_entropy(model(tokens).logits.flatten(0, 1), labels.flatten())


class ResNet50:
    def __init__(self):
        from torchvision.models import resnet50

        with torch.device(DEVICE):
            self.model = resnet50().to(memory_format=torch.channels_last)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3, momentum=0.9, fused=True)

    def create_batch(self, sample_count):
        images = torch.randn(sample_count, 224, 224, 3, device=DEVICE).permute(0, 3, 1, 2)
        return images, torch.randint(1000, (sample_count,), device=DEVICE)

    @torch.autocast(DEVICE, torch.bfloat16)
    def compute_loss(self, model, batch):
        images, labels = batch
        return nn.functional.cross_entropy(model(images), labels)


WORKLOADS = {"gpt2": Gpt2, "resnet50": ResNet50}
