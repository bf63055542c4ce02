"""What `convpack.ops` is made of."""
