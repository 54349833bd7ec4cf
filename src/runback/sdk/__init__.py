"""What an agent can call: the decorators, attempts, checkpoints, claims and questions."""
