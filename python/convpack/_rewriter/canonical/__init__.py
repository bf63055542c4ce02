"""Brings a model to the one form that the translation reads. Every value stays the same."""
