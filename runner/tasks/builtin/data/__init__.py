"""Synthetic data and folders of images or videos, decoded once."""
