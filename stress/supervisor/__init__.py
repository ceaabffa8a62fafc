"""The parent's side: drives the engines, watches them and keeps the figures."""
