"""Rewrites of a program that change its speed and not its meaning."""
