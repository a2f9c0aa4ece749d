"""The kernel that reduces segments, and in `plans.py` the choice between it and XLA."""
