"""FedIC on long-tail.toml's sizes, spending its time where its authors' code does. Prints the seconds of a round.

That is: fp32; each image decoded from its array and augmented alone; a new model for each client; at every server step,
each client's weights copied and loaded into one module; and gradients through the frozen, fine-tuned model.
"""

import copy
import io
import random
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from pyarrow import parquet
from torch import nn
from torch.nn import functional

CLIENTS, CLIENT_ROWS, EPOCHS, BATCH = 8, 608, 2, 64
LABELLED, LABELLED_BATCH, UNLABELLED_BATCH, STEPS = 1000, 20, 32, 100
WIDTH, CLASSES = 16, 10
MEAN, STD = torch.tensor([[0.4914, 0.4822, 0.4465], [0.2023, 0.1994, 0.2010]]).view(2, 3, 1, 1)


def normed(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first, self.second = normed(inputs, outputs, 3, stride), normed(outputs, outputs, 3)
        self.shortcut = nn.Identity() if stride == 1 else normed(inputs, outputs, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.second(self.first(x).relu_()) + self.shortcut(x)).relu_()


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        blocks = Block(WIDTH, WIDTH, 1), Block(WIDTH, 2 * WIDTH, 2), Block(2 * WIDTH, 4 * WIDTH, 2)
        self.body = nn.Sequential(normed(3, WIDTH, 3), nn.ReLU(inplace=True), *blocks, nn.AdaptiveAvgPool2d(1))
        self.head = nn.Linear(4 * WIDTH, CLASSES)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        features = self.body(x).flatten(1)
        return features, self.head(features)


def read(path: Path, count: int) -> list[tuple[np.ndarray, int]]:
    rows = parquet.read_table(path).slice(0, count).to_pylist()
    return [(np.asarray(Image.open(io.BytesIO(row["img"]["bytes"])).convert("RGB")), row["label"]) for row in rows]


def batch_of(rows: list[tuple[np.ndarray, int]]) -> tuple[torch.Tensor, torch.Tensor]:
    views = []
    for pixels, _ in rows:
        left, top = random.randint(0, 8), random.randint(0, 8)
        image = ImageOps.expand(Image.fromarray(pixels), 4).crop((left, top, left + 32, top + 32))
        image = ImageOps.mirror(image) if random.random() < 0.5 else image
        views.append((torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float() / 255 - MEAN) / STD)
    return torch.stack(views), torch.tensor([label for _, label in rows])


def drawn(rows: list[tuple[np.ndarray, int]], size: int) -> tuple[torch.Tensor, torch.Tensor]:
    return batch_of([rows[index] for index in np.random.choice(list(range(len(rows))), size, replace=False)])


def descend(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train_client(start: dict, rows: list[tuple[np.ndarray, int]]) -> dict:
    model = Net()
    model.load_state_dict(start)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(EPOCHS):
        order = random.sample(rows, len(rows))
        for first in range(0, len(order), BATCH):
            inputs, targets = batch_of(order[first : first + BATCH])
            descend(optimizer, functional.cross_entropy(model(inputs)[1], targets))
    return model.state_dict()


class Server:
    def __init__(self, labelled: list, unlabelled: list) -> None:
        self.labelled, self.unlabelled = labelled, unlabelled
        self.student, self.tuned, self.holder = Net(), Net(), Net().eval()
        self.trust, self.gate = nn.Linear(CLASSES, 1), nn.Linear(4 * WIDTH, 1)
        self.scales, self.shifts = nn.Parameter(torch.ones(CLASSES)), nn.Parameter(torch.zeros(CLASSES))
        self.calibrating = torch.optim.Adam(
            [*self.trust.parameters(), *self.gate.parameters(), self.scales, self.shifts]
        )
        self.tuning, self.distilling = (
            torch.optim.Adam(model.parameters(), weight_decay=2e-4) for model in (self.tuned, self.student)
        )

    def teacher(self, states: list[dict], inputs: torch.Tensor) -> torch.Tensor:
        pairs = []
        for state in copy.deepcopy(states):
            self.holder.load_state_dict(state)
            with torch.no_grad():
                pairs.append(self.holder(inputs))
        features, logits = map(torch.stack, zip(*pairs, strict=True))
        trust = self.trust(logits).sigmoid()
        ensemble = self.scales * (trust / trust.sum(0) * logits).sum(0) + self.shifts
        gate = self.gate(features.mean(0)).sigmoid()
        return gate * ensemble + (1 - gate) * self.tuned(inputs)[1]

    def update(self, states: list[dict]) -> None:
        mean = {name: sum(state[name] for state in states) / len(states) for name in states[0]}
        self.tuned.train().load_state_dict(mean)
        for _ in range(STEPS):
            inputs, targets = drawn(self.labelled, LABELLED_BATCH)
            descend(self.tuning, functional.cross_entropy(self.tuned(inputs)[1], targets))
        self.tuned.eval()
        for _ in range(STEPS):
            inputs, targets = drawn(self.labelled, LABELLED_BATCH)
            descend(self.calibrating, functional.cross_entropy(self.teacher(states, inputs), targets))
        self.student.load_state_dict(mean)
        for _ in range(STEPS):
            (others, _), (inputs, targets) = (
                drawn(self.unlabelled, UNLABELLED_BATCH),
                drawn(self.labelled, LABELLED_BATCH),
            )
            taught = (self.teacher(states, others).detach() / 2).softmax(1)
            soft = functional.kl_div((self.student(others)[1] / 2).log_softmax(1), taught, reduction="batchmean")
            descend(self.distilling, (soft + functional.cross_entropy(self.student(inputs)[1], targets)) / 2)


if __name__ == "__main__":
    data = Path(sys.argv[1])
    images = read(next(data.glob("cifar10/train-*.parquet")), LABELLED + CLIENTS * CLIENT_ROWS)
    server = Server(images[:LABELLED], read(next(data.glob("cifar100/test-*.parquet")), 10_000))
    shares = [images[LABELLED + client :: CLIENTS] for client in range(CLIENTS)]
    seconds = []
    for _ in range(2):
        began = time.perf_counter()
        server.update([train_client(server.student.state_dict(), rows) for rows in shares])
        seconds.append(time.perf_counter() - began)
    print(min(seconds))
