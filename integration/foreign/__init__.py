"""Clients from Debian's packages that speak old versions of the protocol."""
