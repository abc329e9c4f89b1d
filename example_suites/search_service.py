"""A semantic-search service: a tokenizer in Python, an encoder in torch, and an index in NumPy."""

import re
import zlib

import numpy as np
import torch
from models import Encoder


class SearchService:
    def __init__(self, document_count=20_000):
        torch.manual_seed(0)
        self.encoder = Encoder().eval()
        self.vectors = np.random.default_rng(0).standard_normal((document_count, 256), dtype=np.float32)

    def tokenize_text(self, text):
        return [zlib.crc32(word.encode()) % 1000 for word in re.findall(r"\w+", text.lower())]

    def encode_tokens(self, token_ids):
        with torch.no_grad():
            return self.encoder(torch.tensor([token_ids]))[0].numpy()

    def search_index(self, embedding, count=5):
        scores = self.vectors @ embedding
        best = np.argpartition(-scores, count)[:count]
        return best[np.argsort(-scores[best])]

    def __call__(self, text):
        return self.search_index(self.encode_tokens(self.tokenize_text(text)))


def create_service():
    return SearchService()
