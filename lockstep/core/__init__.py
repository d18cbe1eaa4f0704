"""What every other part uses: errors, files, trees of tensors, random numbers and the ranks."""
