"""The sites of the Flower app that deployed.py runs: the same training in each of Flower's two APIs."""

import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.client import Client, NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp

ROWS = 1000  # SecAgg+'s default max_weight, at which it quantizes most finely
STEP = 0.001


def train(weights: np.ndarray, number: int, context: Context) -> np.ndarray:
    if number == 2 and "stalled" in context.node_config:
        # Ask the driver for the kill, and hold the reply back so that it always lands within the round.
        Path(context.node_config["stalled"]).touch()
        time.sleep(60)
    # Flower stores and sends equal content once. Real updates differ between sites, so these do too.
    return weights + np.float32(STEP * (context.node_config["site"] + 1))


app = ClientApp()


@app.train()
def reply(message: Message, context: Context) -> Message:
    (weights,) = message.content["arrays"].to_numpy_ndarrays()
    trained = train(weights, message.content["config"]["server-round"], context)
    content = RecordDict({"arrays": ArrayRecord([trained]), "metrics": MetricRecord({"num-examples": ROWS})})
    return Message(content, reply_to=message)


class LegacySite(NumPyClient):
    def __init__(self, context: Context) -> None:
        self.site_context = context

    def fit(self, parameters: list[np.ndarray], config: dict) -> tuple[list[np.ndarray], int, dict]:
        return [train(parameters[0], config["server-round"], self.site_context)], ROWS, {}


def legacy_site(context: Context) -> Client:
    return LegacySite(context).to_client()


legacy_app = ClientApp(client_fn=legacy_site)
secure_app = ClientApp(client_fn=legacy_site, mods=[secaggplus_mod])
