"""Datasets, media, the plan, Ray, packing and the command line."""
