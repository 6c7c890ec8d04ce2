"""Majority vote on the signs of the clients' changes (after Bernstein et al. 2019)."""

import fedloom


class SignVote(fedloom.Algorithm):
    step_size: float = 0.003  # a parameter: set it under [algorithm]

    def round(self, state, server):
        update = server.sum(self.train, state.weights)
        return fedloom.State(state.weights.updated(update, self.step_size * update.change.mean.sign()))

    async def train(self, client, weights):
        trained = await client.train(weights)
        vote = fedloom.Weighted.of(trained.change.tensor().sign(), 1)
        return trained.update().replace(change=vote)
