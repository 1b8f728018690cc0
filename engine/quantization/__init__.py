"""The quantisation methods of linear and MoE layers, and how a checkpoint and the flags select them."""
