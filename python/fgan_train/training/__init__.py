"""The trainers, and what keeps their runs safe."""
