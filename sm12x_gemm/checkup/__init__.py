"""What `sm12x-gemm report` runs and writes: its steps, the process that isolates them, and the Markdown."""
