"""What regroups a stream: batching, packing, mixing and distribution."""
