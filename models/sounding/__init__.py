"""The model of "Clink! Chop! Thud!". Its layers have the names of the published checkpoints."""
