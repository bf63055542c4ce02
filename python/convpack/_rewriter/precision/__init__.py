"""Lowers what gains from a half type, and keeps in fp32 what needs that."""
