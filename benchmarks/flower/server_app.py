"""The server of the Flower app that deployed.py runs: FedAvg over all sites, with no evaluation."""

import json
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import numpy as np
from client_app import STEP
from flwr.app import ArrayRecord, Context
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg as LegacyFedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_PARAMS_RECORD
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

app = ServerApp()


def initial_weights(count: int) -> np.ndarray:
    # Not zeros: Flower splits an array into chunks, and stores and sends equal chunks once.
    return np.random.default_rng(0).random(count, dtype=np.float32)


def run_messages(grid: Grid, context: Context, tick: Callable[..., None]) -> ArrayRecord:
    config = context.run_config
    weights = ArrayRecord([initial_weights(config["parameters"])])
    return FedAvg(fraction_evaluate=0.0).start(grid, weights, config["rounds"], evaluate_fn=tick).arrays


def run_workflow(grid: Grid, context: Context, tick: Callable[..., None]) -> ArrayRecord:
    config = context.run_config

    class TimedFedAvg(LegacyFedAvg):
        def evaluate(self, server_round: int, parameters: object) -> None:
            tick()  # not through evaluate_fn, for which Flower would decode the model

    strategy = TimedFedAvg(
        fraction_evaluate=0.0,
        initial_parameters=ndarrays_to_parameters([initial_weights(config["parameters"])]),
        on_fit_config_fn=lambda number: {"server-round": number},
    )
    # A float is a share of the sites: 1.0 makes every site a neighbour of every other.
    fit = SecAggPlusWorkflow(1.0, config["sites"] // 2 + 1) if config["secure"] else None
    legacy = LegacyContext(context, ServerConfig(num_rounds=config["rounds"]), strategy)
    DefaultWorkflow(fit_workflow=fit)(grid, legacy)
    return legacy.state.array_records[MAIN_PARAMS_RECORD]


def check(weights: ArrayRecord, config: dict) -> None:
    """Flower carries on when sites fail, so make sure that the rounds we timed averaged the right sites."""
    steps = STEP * np.arange(1, config["sites"] + 1)
    expected = steps.mean() + (config["rounds"] - 1) * (steps[1:] if config["kill"] else steps).mean()
    moved = weights.to_numpy_ndarrays()[0] - initial_weights(config["parameters"])
    if np.abs(moved - expected).max() > 1e-5 * config["rounds"]:  # room for SecAgg+'s quantization
        raise RuntimeError(f"The weights moved by {moved.min()} to {moved.max()}, not by {expected}.")


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    # Wait here, not in the strategy: start-up is no part of round 1, and after a kill one site stays missing.
    deadline = time.monotonic() + config["timeout"]
    while len(list(grid.get_node_ids())) < config["sites"]:
        if time.monotonic() > deadline:
            raise TimeoutError("Not all SuperNodes connected.")
        time.sleep(0.5)

    ticks: list[float] = []  # Flower offers to evaluate before round 1 and after every round
    run = run_workflow if config["secure"] or config["legacy"] else run_messages
    weights = run(grid, context, lambda *_: ticks.append(time.perf_counter()))
    status = Path("/proc/self/status").read_text()  # the peak memory, before the check adds to it
    check(weights, config)

    draft = Path(config["result"]).with_suffix(".draft")  # the driver must not see half a file
    draft.write_text(json.dumps({"round_seconds": [end - start for start, end in pairwise(ticks)], "status": status}))
    draft.replace(config["result"])
