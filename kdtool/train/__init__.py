"""The one training loop, and the teacher signals that feed it."""
