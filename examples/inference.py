"""Batch inference on CPUs and GPUs at once, on a Fleet and on plain Ray actors, on one machine.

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
from statistics import median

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

    def embed(self, number, texts):
        return number, embed(self.state, texts)


def plain_ray(name):
    """Lists of actors, by set-up. They reserve nothing, to stay warm beside the Fleet."""
    sees_gpus = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
    worker, have = ray.remote(Worker).options(num_cpus=0, runtime_env=sees_gpus), ray.cluster_resources()
    cards = [f"cuda:{index}" for index in range(int(have.get("GPU", 0)))]
    cpus = [worker.remote(name, "cpu") for _ in range(int(have["CPU"]))]
    gpus = [worker.remote(name, card) for card in cards * 3]
    setups = {"an actor per core and GPU": cpus + gpus[: len(cards)]}
    if cards:  # listed twice, an actor has its next batch waiting
        setups |= {"one actor per GPU": gpus[: len(cards)] * 2, "three actors per GPU": gpus * 2}
    return setups


def on_pool(actors, batches):
    # Unordered, since `map` leaves an actor idle until all earlier batches are done.
    done = ray.util.ActorPool(actors).map_unordered(lambda a, item: a.embed.remote(*item), enumerate(batches))
    return [vectors for _, vectors in sorted(done)]


def in_turns(contenders, warm_ups=2, rounds=3):
    """Median seconds by name. All must give the same vectors."""
    times, expected = {name: [] for name in contenders}, None
    for _ in range(warm_ups + rounds):
        for name, work in contenders.items():
            start = time.perf_counter()
            vectors = np.concatenate(work())
            times[name].append(time.perf_counter() - start)
            expected = vectors if expected is None else expected
            np.testing.assert_allclose(vectors, expected, atol=2e-3, equal_nan=False)
    for name, seconds in times.items():
        print(f"{name}: {', '.join(f'{s:.3f}' for s in seconds[warm_ups:])} s")
    return {name: median(seconds[warm_ups:]) for name, seconds in times.items()}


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
        return [future.result() for future in futures]

    # The other actors hold the GPU too, and the Fleet sits idle during their turns.
    with passport.Fleet(share_gpus=True, idle_s=600) as fleet:
        pools = {name: partial(on_pool, actors, batches) for name, actors in plain_ray(options.model).items()}
        times = in_turns(pools | {"Passport": on_fleet})
    print("Passport's batches by device:", dict(Counter(future.placement.device_kind for future in futures)))
    best = min(pools, key=times.get)
    print(f"The same vectors; speed-up over plain Ray's best ({best}): {times[best] / times['Passport']:.2f}")
