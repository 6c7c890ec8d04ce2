"""Files to typed columns, and columns to splits and clients."""
