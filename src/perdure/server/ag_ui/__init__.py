"""The AG-UI protocol, version 1.0. Its own Python package is not used: it is slow to import."""
