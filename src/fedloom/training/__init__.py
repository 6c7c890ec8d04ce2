"""The local training loop, for clients and server alike."""
