"""What libraries and scripts expect of DistributedDataParallel."""
