"""The GPU kernels for weight-only quantised matrices (`PackedMatrix`), in linear layers and in experts."""
