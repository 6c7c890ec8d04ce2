"""The side that holds rows. It does nothing that its operator has not accepted."""
