"""What `rockfuse check` runs: each kind of kernel on one device, and a report to hand on."""
