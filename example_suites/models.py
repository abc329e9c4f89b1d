"""The models that the example suites gate. In a real project these come from your own package."""

import numpy as np
import torch
from torch import nn


class Encoder(nn.Module):
    def __init__(self, width=256, layers=2):
        super().__init__()
        self.embedding = nn.Embedding(1000, width)
        layer = nn.TransformerEncoderLayer(width, nhead=4, dim_feedforward=4 * width, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, layers)

    def forward(self, input_ids):
        return self.layers(self.embedding(input_ids)).mean(dim=1)


def create_small_cnn():
    blocks = [(nn.Conv2d(a, b, 3, stride=2), nn.BatchNorm2d(b), nn.ReLU()) for a, b in [(3, 32), (32, 64), (64, 128)]]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)
    return nn.Sequential(*(layer for block in blocks for layer in block), *head).eval()


class Classifier:
    """Pre-processing in NumPy, a model, and post-processing in Python."""

    def __init__(self):
        self.model = create_small_cnn()

    def __call__(self, photo):
        pixels = (photo.astype(np.float32) - photo.mean()) / (photo.std() + 1e-6)
        with torch.no_grad():
            scores = self.model(torch.from_numpy(pixels).float().permute(2, 0, 1)[None])[0].softmax(0)
        return sorted(enumerate(scores.tolist()), key=lambda pair: -pair[1])[:3]
