"""Stored formats: masks, samples, shards and the manifest. Imports no other part of egomill."""
