"""Where logs live: the contract, and its back ends."""
