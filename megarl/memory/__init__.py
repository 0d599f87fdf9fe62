"""Who is on the GPU when, and whether it fits."""
