"""Embed texts on all CPUs and GPUs at once, with no batch size to choose.

    pip install torch transformers
    python examples/inference.py [--model NAME_OR_FOLDER] [--texts N]

The texts are paragraphs of Python's own manual. The model is fetched from Hugging Face on first use.
"""

import argparse
import random
import time
from functools import partial
from pydoc_data.topics import topics

import numpy as np

import passport

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def load(name, device):
    from transformers import AutoModel, AutoTokenizer

    return AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).to(device).eval()


def embed(state, texts):
    import torch

    tokenizer, model = state
    tokens = tokenizer(texts, padding=True, truncation=True, max_length=128, return_tensors="pt")
    with torch.inference_mode():
        hidden = model(**tokens.to(model.device)).last_hidden_state
    mask = tokens["attention_mask"][..., None]
    return ((hidden * mask).sum(1) / mask.sum(1)).cpu().numpy()


def embedding_task(name):
    """Each lane loads the model once, on its own device."""
    return passport.task(setup=partial(load, name), devices=("cpu", "gpu"), arrays="numpy")(embed)


def paragraphs(count):
    return random.Random(0).choices("".join(topics.values()).split("\n\n"), k=count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--texts", type=int, default=2000)
    options = parser.parse_args()
    texts = paragraphs(options.texts)

    with passport.Fleet() as fleet:
        began = time.perf_counter()
        vectors = np.stack(fleet.map_batches(embedding_task(options.model), texts))
        print(f"{vectors.shape[0]} vectors of {vectors.shape[1]} in {time.perf_counter() - began:.1f} s")
