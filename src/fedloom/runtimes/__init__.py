"""Where client steps run."""
