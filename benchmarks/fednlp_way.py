"""One round as FedNLP computes it: fp32, every text padded to the maximum, and whole models copied and averaged.

Prints the examples a second. Arguments: a CSV file of text and label, the model, the length, the clients, the batch.
"""

import copy
import sys
import time

import pandas as pd
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer


def train(model: torch.nn.Module, ids: torch.Tensor, labels: torch.Tensor, batch_size: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, weight_decay=0)
    for inputs, targets in zip(ids.split(batch_size), labels.split(batch_size), strict=True):
        torch.nn.functional.cross_entropy(model(inputs).logits, targets).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        model.zero_grad()


def main(path: str, name: str, length: int, clients: int, batch_size: int) -> None:
    rows = pd.read_csv(path)
    labels = torch.tensor(pd.factorize(rows["label"])[0])
    options = {"padding": "max_length", "truncation": True, "max_length": length, "return_tensors": "pt"}
    ids = AutoTokenizer.from_pretrained(name)(list(rows["text"]), **options)["input_ids"]
    model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=int(labels.max()) + 1).train()
    train(model, ids[:2], labels[:2], batch_size)  # so that nothing is timed for the first time
    began, start, ends = time.perf_counter(), copy.deepcopy(model.state_dict()), []
    for own, targets in zip(ids.chunk(clients), labels.chunk(clients), strict=True):
        model.load_state_dict(start)
        train(model, own, targets, batch_size)
        ends.append(copy.deepcopy(model.state_dict()))
    model.load_state_dict({key: sum(end[key] for end in ends) / clients for key in start})
    print(len(rows) / (time.perf_counter() - began))


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
