"""What a client adds to the sum under client-level DP."""

from fedloom.messages import Record
from fedloom.weights import Update


class Contribution(Record):
    update: Update  # no longer than the clip, and of weight 1
    vote: float  # 0.5 if it was that short already, else -0.5
