"""Skills, in the Agent Skills format: instructions that are loaded when they are needed."""
