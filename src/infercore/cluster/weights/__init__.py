"""How a node comes by the tensors of its layers."""
