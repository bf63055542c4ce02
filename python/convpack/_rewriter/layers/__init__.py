"""Translates the model's nodes into steps, a few at a time. It changes nothing."""
