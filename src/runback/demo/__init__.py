"""The example that `runback demo` runs: a support agent, a shop, and a fake model."""
