"""What a weight is: its formats, and how checkpoints store and name them. Nothing here knows a kernel."""
