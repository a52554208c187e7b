"""SAM 2.1: its layers, run at any resolution, and a tracking loop over them."""
