"""Commands that stand on runs: init, partition, compare, evaluate and predict."""
