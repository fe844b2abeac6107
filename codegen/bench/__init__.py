"""Times our kernels beside their peers. Everything here but `workloads` and `report` needs torch."""
