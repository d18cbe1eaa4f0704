"""Building, calling and inspecting any `nn.Module`."""
