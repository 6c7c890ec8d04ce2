"""Runs between real sites: what both sides share, the server, a site, and a rehearsal of all on one machine."""
