"""A job with parties between real machines. The server passes sealed letters on, and is the coordinator."""
