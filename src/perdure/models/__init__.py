"""Model settings, the transport and one codec per protocol."""
