"""Batch inference on CPUs and GPUs at once, on a Fleet and on a pool of plain Ray actors.

    pip install torch transformers
    python examples/inference.py [--model NAME_OR_FOLDER] [--batches N]

The texts are paragraphs of Python's own manual. The model is fetched from Hugging Face on first use.
"""

import argparse
import random
import time
from collections import Counter
from functools import partial
from pydoc_data.topics import topics

import numpy as np
import ray

import passport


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


class Worker:
    def __init__(self, name, device):
        self.state = load(name, device)

    def embed(self, texts):
        return embed(self.state, texts)


def timed(name, work):
    for attempt in ("first run", "second run", "warm"):
        start = time.perf_counter()
        vectors = np.concatenate(list(work()))
        seconds = time.perf_counter() - start
        print(f"{name}, {attempt}: {seconds:.2f} s")
    return vectors, seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--batches", type=int, default=60)
    options = parser.parse_args()
    paragraphs, draw = "".join(topics.values()).split("\n\n"), random.Random(0)
    batches = [draw.sample(paragraphs, draw.choice([1, 1, 4, 64])) for _ in range(options.batches)]

    # No class: what a batch of each length costs on each model of device is learned as it runs.
    task = passport.task(size=len, setup=partial(load, options.model), devices=("cpu", "gpu"), arrays="numpy")
    task, futures = task(embed), []

    def on_fleet():
        futures[:] = [fleet.submit(task, batch) for batch in batches]
        return (future.result() for future in futures)

    with passport.Fleet() as fleet:
        ours, ours_s = timed("Passport", on_fleet)
    print("Batches by device:", dict(Counter(future.placement.device_kind for future in futures)))

    have, worker = ray.cluster_resources(), ray.remote(Worker)
    actors = [worker.options(num_cpus=1).remote(options.model, "cpu") for _ in range(int(have["CPU"]))]
    for _ in range(int(have.get("GPU", 0))):
        actors.append(worker.options(num_cpus=0, num_gpus=1).remote(options.model, "cuda:0"))
    pool = ray.util.ActorPool(actors)
    rays, rays_s = timed("Ray actors", lambda: pool.map(lambda actor, b: actor.embed.remote(b), batches))
    np.testing.assert_allclose(ours, rays, atol=2e-3)
    print(f"The same {len(ours)} vectors; speed-up {rays_s / ours_s:.2f}")
