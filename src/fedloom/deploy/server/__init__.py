"""The side that coordinates. It trusts nothing that a site sends."""
