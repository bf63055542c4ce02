"""What `convpack.torch` is made of."""
