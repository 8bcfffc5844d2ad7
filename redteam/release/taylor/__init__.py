"""The stored form of a TaylorMLP release."""
