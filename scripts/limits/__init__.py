"""The cases of check_limits.py, and what runs them."""
