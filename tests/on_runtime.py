"""Runs every variant on the runtime that the first argument sets, and saves the models. Also run under mpiexec."""

import importlib
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from support import ROOT, blobs, flat, run, with_its_needs

import fedloom
from fedloom.algorithms.catalog import ALGORITHMS

JOB = {
    "rounds": 3,
    "clients.count": 5,
    "clients.per_round": 4,
    "clients.partition": {"name": "quantity", "alpha": 2},
    "model": {"name": "mlp", "hidden": [50, 50], "dropout": 0.1, "norm": "batch"},
    "train.batch_size": 8,
    "train.lr": 0.02,
    "runtime.workers": 2,
}
VARIANTS = {name: with_its_needs(name) for name in ALGORITHMS}
VARIANTS |= {
    "median": {"aggregation.rule": "median", "privacy.secure_aggregation": False},
    "plug-in": {"algorithm": f"{ROOT}/examples/sign_vote.py:SignVote", "privacy.secure_aggregation": False},
    "ratio loss": {"train.loss": "ratio", "server.labels_per_class": 8, "server.rebalance": "lws"},
    "stages": {"aggregation.compress": {"top": 1.0}, "personal": "fedper", "privacy.secure_aggregation": False},
    "drop-outs": {"clients.count": 8, "clients.per_round": 8, "clients.dropout": 0.2, "aggregation.clip": 0.2},
}


def outcome(variant, settings):
    def loss(outputs, targets):
        return torch.nn.functional.cross_entropy(outputs, targets, label_smoothing=0.1)

    try:
        job = JOB | VARIANTS[variant] | settings
        result = run(job, train=blobs(400), loss=None if "train.loss" in job else loss)
    except fedloom.FedloomError as error:
        return str(error)
    return {"weights": flat(result).tolist(), "test": result.summary["test"], "runtime": result.summary["runtime"]}


def in_a_fork(variant, settings):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(outcome, variant, settings).result()


if __name__ == "__main__":
    settings = json.loads(sys.argv[1])
    if settings.get("runtime.name") == "ray":  # two nodes, of which one has two workers and must sum them
        import ray
        from ray.cluster_utils import Cluster

        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 2, "include_dashboard": False})
        cluster.add_node(num_cpus=1)
        settings |= {"runtime.address": cluster.address}
    if settings.get("runtime.name") == "grpc":  # once gRPC has run in a process, its sites would start from nothing
        importlib.import_module("fedloom.deploy.rehearsal")
        outcome("fedavg", {})
        outcomes = {variant: in_a_fork(variant, settings) for variant in sys.argv[3:]}
    else:
        outcomes = {variant: outcome(variant, settings) for variant in sys.argv[3:]}
    if "runtime.address" in settings:
        assert not ray.is_initialized()
        cluster.shutdown()
    Path(sys.argv[2]).write_text(json.dumps(outcomes))
