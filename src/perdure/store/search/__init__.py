"""What every back end's search shares, so that all rank alike: terms, batches and ranking."""
