"""Many real nodes in one process, on a virtual clock, network and disk, all driven by one seed."""
