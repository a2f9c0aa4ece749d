"""The kernels that scan, and in `plans.py` the choice between them and XLA."""
