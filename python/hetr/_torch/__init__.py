"""PyTorch's side of the package: tracing a module, and keeping its weights up to date."""
