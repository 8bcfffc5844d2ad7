"""SOLID's training-free measure of what is worth securing."""
